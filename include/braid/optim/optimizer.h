#pragma once

/// \file
/// The interface of braid's optimisers.

#include <braid/nn/parameter.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace braid {

/// What braid's optimisers have in common. Each updates the box of each parameter that this rank keeps, and a `State`
/// saves and loads any of them through this interface.
class Optimizer {
 public:
  /// What the optimiser keeps for one parameter.
  struct Slot {
    Parameter parameter;  ///< The parameter that the slot's state belongs to.
    /// Tensors that are laid out as `parameter.local()` is, by PyTorch's names, such as "exp_avg". They are undefined
    /// before the parameter's first update.
    std::map<std::string, at::Tensor> state;
    int64_t steps = 0;  ///< The number of updates that the parameter has had.
  };

  virtual ~Optimizer() = default;

  /// Updates each parameter that has a gradient, as if that gradient had been multiplied by `gradient_scale`.
  void step(double gradient_scale = 1);

  /// The first half of `step`: it does all of the step's communication, and changes no weight and no moment.
  void prepare_step(double gradient_scale = 1);

  /// The second half of `step`: it updates this rank's boxes, and needs no other rank. See `FailureSaver::update`.
  void finish_step();

  /// Frees the gradients.
  void zero_grad();

  /// One slot for each parameter, in the order in which the constructor got them.
  std::span<Slot> slots() { return slots_; }

  /// The device on which the optimiser keeps a parameter's state.
  virtual at::Device state_device(const Parameter& parameter) const { return parameter.local().device(); }

  /// The addresses of the numeric options that apply to a parameter, with null for an option that is 0 for it.
  /// Checkpoints hold the options in this order, so an optimiser never changes the order.
  virtual std::vector<double*> numeric_options(const Parameter& parameter) = 0;

 protected:
  /// Makes a slot for each parameter, with an undefined tensor for each of `state_names`.
  Optimizer(const Parameters& parameters, const std::vector<std::string>& state_names);
  /// A copy shares the parameters, and the state tensors that exist already.
  Optimizer(const Optimizer&) = default;
  /// Takes over the other optimiser's parameters and state.
  Optimizer(Optimizer&&) = default;
  /// Shares the other optimiser's parameters, and the state tensors that exist already.
  Optimizer& operator=(const Optimizer&) = default;
  /// Takes over the other optimiser's parameters and state.
  Optimizer& operator=(Optimizer&&) = default;

  /// Does the work of `prepare_step` for the parameters that have gradients. Their state is zeros at first.
  virtual void prepare(std::span<const Slot* const> /*slots*/, double /*gradient_scale*/) {}

  /// Updates the parameters that have gradients. Each slot's step is counted already, and its state is zeros at first.
  virtual void update(std::span<const Slot* const> slots, double gradient_scale) = 0;

 private:
  std::vector<Slot*> slots_with_gradients();

  std::vector<Slot> slots_;
  std::optional<double> prepared_scale_;
};

}  // namespace braid
