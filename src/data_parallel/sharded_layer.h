#pragma once

#include "data_parallel/unit.h"
#include "nn/step_hooks.h"
#include "torch_internals/autograd.h"

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace braid::detail {

class FsdpContext;

/// Decides when a layer's units are gathered, freed and reduced, from its calls, their backward, and a schedule's
/// events. It passes those events on to the layers nested in it.
class ShardedLayer : public StepHooks, public std::enable_shared_from_this<ShardedLayer> {
 public:
  using Ptr = std::shared_ptr<ShardedLayer>;
  using Units = std::vector<std::shared_ptr<Unit>>;
  /// Which of its neighbours a layer prefetches.
  enum class Direction : uint8_t { None, Forward, Backward };

  /// `units` are those that the layer computes with: its own, and any that hold a weight tied to one of its.
  ShardedLayer(const Layer& layer, Units units, std::vector<Ptr> nested, const DataAxes& axes,
               const ShardOptions& options);

  const std::string& name() const { return name_; }
  const std::string& prefix() const { return prefix_; }
  const torch::nn::Module& module() const { return *module_; }
  const Parameters& parameters() const { return parameters_; }
  const Units& units() const { return units_; }
  const std::vector<Ptr>& nested() const { return nested_; }
  bool scheduled() const { return step_.has_value(); }
  /// Whether any parameter is not frozen.
  bool trains() const;

  void set_reshard_after_forward(bool reshard) { reshard_after_forward_ = reshard; }
  /// Makes each of the two prefetch the other.
  void follow(const Ptr& previous);

  Tensors forward(const Layer::Forward& inner, Tensors inputs);
  /// Around the backward of one call. A backward with `create_graph` gathers the parameters, but takes no gradients.
  void enter_backward(Direction prefetch);
  void leave_backward(const Node* exit);
  /// When the outermost backward is over, whether or not it came to this layer.
  void end_of_backward();
  /// Forgets a backward or a step that threw.
  void abandon();

  void begin_step() override;
  void unshard() override;
  void reshard() override;
  void begin_backward(Pass pass, bool last) override;
  void end_backward(Pass pass, bool last) override;
  void reduce_gradients() override;
  void end_step() override;

 private:
  struct Step {
    bool finished = false;  // The last backward has begun.
    Pass pass = Pass::Full;
    bool entered = false;  // In this pass.
  };

  bool reshards() const { return reshard_after_forward_.value_or(!scheduled()); }
  bool whole_pass() const { return step_ && step_->pass != Pass::Full; }
  Tensors call(const Layer::Forward& inner, Tensors inputs) const;
  /// The layer that runs next in that direction, if there is one.
  Ptr neighbour(Direction direction) const;
  void begin_call_backward(Direction prefetch, bool takes_gradients);
  void hold();
  /// Gathers this layer, and starts to gather the next ones, up to the first that is not light.
  void gather(Direction prefetch);
  void release();
  void open();
  void close();
  void reduce(const Node* exit = nullptr);
  void finish();
  void stand_in_for_backward();

  std::string name_;
  std::string prefix_;
  const torch::nn::Module* module_;
  Parameters parameters_;
  Units units_;
  std::vector<Ptr> nested_;
  std::shared_ptr<FsdpContext> context_;
  std::weak_ptr<ShardedLayer> previous_;
  std::weak_ptr<ShardedLayer> next_;

  std::optional<bool> reshard_after_forward_;
  bool overlap_;

  int forwards_ = 0;           // Those that are running.
  bool holding_ = false;       // It has acquired its units.
  bool open_ = false;          // Its units take gradients.
  bool has_backward_ = false;  // Its last call with gradients recorded one.
  std::optional<Step> step_;
};

}  // namespace braid::detail
