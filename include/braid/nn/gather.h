#pragma once

/// \file
/// Copies a distributed model into a plain one.

#include <braid/nn/layer.h>

#include <optional>

namespace braid {

/// A model in any of the forms that `gather_model` takes: a module, a layer, or a list of layers. An empty `ModelRef`
/// stands for no model.
class ModelRef {
 public:
  ModelRef() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  /// Refers to the tensors of a list of layers, under their names in the whole model.
  ModelRef(const Layers& layers);
  /// Refers to the tensors of one layer, under their names in the whole model.
  ModelRef(const Layer& layer) : ModelRef(Layers{layer}) {}
  /// Refers to the tensors of a module, under their names in that module.
  ModelRef(const torch::nn::Module& module) { add(module, ""); }
  /// Refers to the tensors of a TorchScript module, under the names that they have in Python.
  ModelRef(const torch::jit::Module& module);
  /// Refers to the tensors of the module in a holder such as `torch::nn::Sequential`.
  template <typename M>
  ModelRef(const torch::nn::ModuleHolder<M>& module) : ModelRef(*module) {}
  /// Refers to the tensors of the module that the pointer owns.
  template <std::derived_from<torch::nn::Module> M>
  ModelRef(const std::shared_ptr<M>& module) : ModelRef(*module) {}
  // NOLINTEND(google-explicit-constructor)

  /// The model's parameters and buffers. A tied tensor is there under each of its names.
  const NamedTensors& tensors() const { return tensors_; }

 private:
  void add(const torch::nn::Module& module, const std::string& prefix);

  NamedTensors tensors_;
};

/// Copies a distributed model, in any layout, into a plain model of the same architecture: for `torch::save`, self-play
/// or serving. `plain` gets the whole value of each parameter, and the buffers of the first replica. Tensors are
/// matched by name, and `plain` keeps its own dtype and device. A rank holds one whole tensor at a time beside `plain`.
///
/// With a `root`, only that rank's `plain` is filled, and the other ranks may pass `{}`. Otherwise every rank's is. The
/// call is collective over `world`, whose ranks together hold the model. If a name or a shape does not match, every
/// rank throws a UsageError, and nothing is changed.
void gather_model(const ModelRef& distributed, const ModelRef& plain, const Group& world, std::optional<int> root = {});

}  // namespace braid
