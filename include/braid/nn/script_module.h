#pragma once

/// \file
/// A TorchScript module as an ordinary `torch::nn::Module`.

#include <braid/nn/parameter.h>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <memory>
#include <string>
#include <vector>

namespace braid {

namespace detail {
class ScriptFunction;
}  // namespace detail

/// A `torch::nn::Module` with the submodules, parameters and buffers of a TorchScript module, under the names that they
/// have in Python. The two modules share their tensors and their training mode, so training either one trains both.
/// The `name()` of each submodule is that of its Python class.
class ScriptModuleImpl : public torch::nn::Module {
 public:
  /// Wraps a module, such as the result of `torch::jit::load`. No tensor is copied.
  explicit ScriptModuleImpl(const torch::jit::Module& script);

  /// Calls the script's `forward`, with the same arguments and result as `torch::jit::Module::forward`. The script runs
  /// operator by operator in every call, without the optimisations of TorchScript's executor.
  c10::IValue forward(std::vector<c10::IValue> inputs, const torch::jit::Kwargs& keywords = {});

  /// The TorchScript module, for `save` and for its other methods.
  const torch::jit::Module& script() const { return script_; }

  /// Sets the training mode of the script and of its submodules.
  void train(bool on = true) override;
  /// Whether the script is in training mode, whichever of the two modules has set that mode.
  bool is_training() const noexcept override;

 private:
  torch::jit::Module script_;
  std::shared_ptr<const detail::ScriptFunction> forward_;  // Null until the first call.
};

/// The holder of a `ScriptModuleImpl`, as `torch::nn::Linear` is that of a `LinearImpl`.
using ScriptModule = torch::nn::ModuleHolder<ScriptModuleImpl>;

/// The parameters of a TorchScript module, each once, under the names that they have in Python.
Parameters parameters(const torch::jit::Module& module);

}  // namespace braid
