#pragma once

/// \file
/// The layer: the unit to which braid applies every kind of parallelism.

#include <braid/error.h>
#include <braid/nn/parameter.h>

#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace braid {

/// Tensors by name, such as a batch's named inputs or a model's state.
using NamedTensors = std::map<std::string, at::Tensor>;

class Layer;
class ScriptModuleImpl;

namespace detail {
struct LayerState;
LayerState& state_of(const Layer& layer);
}  // namespace detail

/// The named value in which `forward` sums the terms that layers add to the loss.
inline constexpr const char* kAddedLoss = "braid.added_loss";

/// The unit that parallelism transforms: a name, a module, and a function from tensors to tensors. A model is a list
/// of layers, each of which takes the tensors that the layer before it returned.
///
/// A `Layer` is a handle: its copies are the same layer, and see each other's changes.
class Layer {
 public:
  /// The function that a layer runs, from its inputs to its outputs.
  using Forward = std::function<Tensors(Tensors)>;

  /// A module and the function that runs it.
  struct Body {
    /// Runs `forward`, which may use the parameters and buffers of `module` in any way.
    Body(std::shared_ptr<torch::nn::Module> module, Forward forward)
        : module(std::move(module)), forward(std::move(forward)) {}

    /// Runs the module's own `forward`, which takes up to four tensors or a vector of them, and returns a tensor, a
    /// tuple or a vector.
    template <std::derived_from<torch::nn::Module> M>
    Body(std::shared_ptr<M> module);  // NOLINT(google-explicit-constructor)
    /// Runs the own `forward` of the module in a holder such as `torch::nn::Linear`.
    template <typename M>
    Body(const torch::nn::ModuleHolder<M>& module) : Body(module.ptr()) {}  // NOLINT(google-explicit-constructor)

    /// Runs the `forward` of a TorchScript module. The layer's inputs are its arguments in order, and the tensors in
    /// its result are the layer's outputs. docs/torchscript.md says how tuples, lists, numbers and None are passed.
    Body(const torch::jit::Module& script);  // NOLINT(google-explicit-constructor)
    /// The same for a TorchScript module that is wrapped already.
    Body(const std::shared_ptr<ScriptModuleImpl>& wrapper);  // NOLINT(google-explicit-constructor)

    std::shared_ptr<torch::nn::Module> module;  ///< Null for a plain function.
    Forward forward;                            ///< The function that a call of the layer runs.
    bool global_names = false;  ///< Whether the names in the module are already those of the whole model.
  };

  /// A layer whose module exists already, and so takes memory on every rank that makes the layer.
  Layer(std::string name, Body body);

  /// A layer that is built when it is first used, and so only on the ranks that run it. While `build` runs, LibTorch's
  /// generator is seeded from `name` and from the `torch::manual_seed` at the layer's first use or transformation. The
  /// layer's weights are therefore the same whichever other layers a rank builds.
  static Layer deferred(std::string name, std::function<Body()> build);

  /// The name by which a split point, a plan or an error message refers to the layer.
  const std::string& name() const;

  /// False for a deferred layer that has not been used yet.
  bool is_built() const;

  /// The time that the layer takes, in any unit that the model's layers share. `balance` cuts by it. The default is 1.
  double cost() const;
  /// Sets `cost`, which must be finite and not negative, and returns this layer.
  Layer& set_cost(double cost);

  /// Deferred layers that together do what this layer does, with the same parameters under the same names. A pipeline
  /// that is cut between two parts runs the parts in place of this layer. The first part has this layer's name.
  /// A layer can be split into parts only before it is built or transformed.
  const std::vector<Layer>& parts() const;
  /// Sets `parts`, and returns this layer. Throws a UsageError if the parts are not as `parts` describes them.
  Layer& set_parts(std::vector<Layer> parts);
  /// Whether this layer is one of the `parts` of another layer.
  bool is_part() const;

  /// The named values that the layer reads. Named values are skip connections, and side inputs such as masks. A layer
  /// gets the values that it reads after its other inputs. A value that no earlier layer writes is a named input of the
  /// batch.
  const std::vector<std::string>& reads() const;
  /// The named values that the layer writes, which it returns after its other outputs.
  const std::vector<std::string>& writes() const;
  /// Appends `value` to the layer's `reads`, and returns this layer.
  Layer& read(std::string value);
  /// Appends `value` to the layer's `writes`, and returns this layer.
  Layer& write(std::string value);
  /// As `read`, but if the value is missing, the layer gets an undefined tensor in its place.
  Layer& read_optional(std::string value);

  /// Declares that the layer's very last output is a scalar to add to the loss, such as a router's balance loss. A
  /// `Pipeline` weighs that term as it weighs the result of its loss function, whichever stage the layer is in.
  Layer& add_loss();
  /// Whether `add_loss` has been called.
  bool adds_loss() const;

  /// The layer's module. The call builds a deferred layer.
  torch::nn::Module& module() const;
  /// The layer's parameters, each named by `prefix`, a dot, and its name in the module. The call builds a deferred
  /// layer.
  const Parameters& parameters() const;
  /// Runs the layer, with every transformation that has been applied to it. The call builds a deferred layer.
  Tensors operator()(Tensors inputs) const;

  /// The prefix of the parameters' names: the layer's name, or nothing if the names in the module are global.
  std::string prefix() const;

  /// Calls `transform` at once if the layer is built, and otherwise as soon as it is. Every transformation goes through
  /// this call, and so builds no layer. `transform` may add parameters to the module, freeze them or cast them.
  void when_built(std::function<void(Layer&)> transform);

  /// Replaces the layer's function with the one that `transform` makes of it, when the layer is built.
  void wrap(std::function<Forward(Forward inner)> transform);

 private:
  friend detail::LayerState& detail::state_of(const Layer& layer);

  explicit Layer(std::shared_ptr<detail::LayerState> state) : state_(std::move(state)) {}
  detail::LayerState& built() const;

  std::shared_ptr<detail::LayerState> state_;
};

/// A model: layers in the order in which they run.
using Layers = std::vector<Layer>;

/// Runs the layers in order. `named` holds the values that the layers read. The values that they write are put into
/// `named`, and so is the sum of the terms that they add to the loss, as `kAddedLoss`.
Tensors forward(const Layers& layers, Tensors inputs, NamedTensors& named);

/// The same for a caller that does not keep `named`. If any layer adds to the loss, the sum is one more output.
Tensors forward(const Layers& layers, Tensors inputs, NamedTensors&& named = {});

/// The parameters of the layers, in order. A parameter that several layers hold comes once, with its first name.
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
