#pragma once

#include <braid/error.h>
#include <braid/nn/parameter.h>
#include "nn/step_hooks.h"

#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace braid {

using NamedTensors = std::map<std::string, at::Tensor>;

/// The unit that parallelism transforms: a name, a module, and a function from tensors to tensors. A model is a list
/// of layers, each of which takes what the one before returned.
///
/// A handle: copies are the same layer, and see each other's changes.
class Layer {
 public:
  using Forward = std::function<Tensors(Tensors)>;

  /// A module and the function that runs it.
  struct Body {
    Body(std::shared_ptr<torch::nn::Module> module, Forward forward)
        : module(std::move(module)), forward(std::move(forward)) {}
    /// Runs the module's own `forward`, which takes up to four tensors or a vector of them, and returns a tensor, a
    /// tuple or a vector.
    template <std::derived_from<torch::nn::Module> M>
    Body(std::shared_ptr<M> module);  // NOLINT(google-explicit-constructor)
    template <typename M>
    Body(const torch::nn::ModuleHolder<M>& module) : Body(module.ptr()) {}  // NOLINT(google-explicit-constructor)

    std::shared_ptr<torch::nn::Module> module;  ///< Null for a plain function.
    Forward forward;
    bool global_names = false;  ///< Whether the module's own names are already those of the whole model.
  };

  Layer(std::string name, Body body);

  /// A layer that is built when it is first used, and so only on the ranks that own it. `build` sees LibTorch's
  /// generator seeded from `torch::manual_seed` and `name`: the layer is the same whichever others a rank builds.
  static Layer deferred(std::string name, std::function<Body()> build);

  const std::string& name() const;
  /// False for a deferred layer until it is first used.
  bool is_built() const;

  /// The time that the layer takes, in any unit that the model's layers share. For balancing stages; 1 unless set.
  double cost() const;
  Layer& set_cost(double cost);

  /// Deferred layers that together do what this one does, with the same parameters, which they name after this one. A
  /// pipeline takes them in its place if it is cut between them. The first has this layer's name. It loses them once it
  /// is built or transformed.
  const std::vector<Layer>& parts() const;
  Layer& set_parts(std::vector<Layer> parts);
  bool is_part() const;

  /// Named values, which reach a layer past those before it. The layer gets the values that it reads after its other
  /// inputs, and returns those that it writes after its other outputs. A value that no earlier layer writes is a named
  /// input of the batch.
  const std::vector<std::string>& reads() const;
  const std::vector<std::string>& writes() const;
  Layer& read(std::string value);
  Layer& write(std::string value);

  /// These build a deferred layer. Parameters are named `<layer>.<name in the module>`, unless they have a name.
  torch::nn::Module& module() const;
  const Parameters& parameters() const;
  Tensors operator()(Tensors inputs) const;

  // For transformations.

  /// What comes before the names in the module: the layer's name, or nothing if they are global.
  std::string prefix() const;
  /// Calls `transform` at once, or for a deferred layer as soon as it is built.
  void when_built(std::function<void(const Layer&)> transform) const;
  /// Replaces the layer's function with what `transform` makes of it.
  void wrap(const std::function<Forward(Forward inner)>& transform) const;
  /// Internal. Adds a listener for the events of a schedule that runs this layer.
  void listen(std::shared_ptr<detail::StepHooks> hooks) const;
  const std::vector<std::shared_ptr<detail::StepHooks>>& listeners() const;

 private:
  struct State;
  explicit Layer(std::shared_ptr<State> state) : state_(std::move(state)) {}
  State& built() const;

  std::shared_ptr<State> state_;
};

using Layers = std::vector<Layer>;

/// Runs the layers in order. `named` holds the values that they read; those that they write are added to it.
Tensors forward(const Layers& layers, Tensors inputs, NamedTensors& named);
Tensors forward(const Layers& layers, Tensors inputs);

/// The parameters of the layers, in order, each once.
Parameters parameters(const Layers& layers);

namespace detail {

inline Tensors as_tensors(Tensors outputs) { return outputs; }
inline Tensors as_tensors(at::Tensor output) { return {std::move(output)}; }
template <typename... T>
Tensors as_tensors(const std::tuple<T...>& outputs) {
  return std::apply([](const auto&... output) { return Tensors{output...}; }, outputs);
}

/// Calls `module.forward` with `taken` and then the rest of `inputs`, as separate arguments where it takes those.
template <typename M, typename... Taken>
Tensors call_forward(M& module, const Tensors& inputs, const Taken&... taken) {
  constexpr size_t kMostArguments = 4;
  if constexpr (sizeof...(taken) > 0 && requires { module.forward(taken...); }) {
    if (inputs.size() == sizeof...(taken)) return as_tensors(module.forward(taken...));
  }
  if constexpr (sizeof...(taken) < kMostArguments) {
    if (inputs.size() > sizeof...(taken)) return call_forward(module, inputs, taken..., inputs[sizeof...(taken)]);
  }
  if constexpr (requires { module.forward(inputs); }) {
    return as_tensors(module.forward(inputs));
  } else {
    throw UsageError("the forward of {} does not take {} tensors; give the layer a function that calls it",
                     module.name(), inputs.size());
  }
}

}  // namespace detail

template <std::derived_from<torch::nn::Module> M>
Layer::Body::Body(std::shared_ptr<M> module)
    : Body(module, [module](const Tensors& inputs) { return detail::call_forward(*module, inputs); }) {}

}  // namespace braid
