#pragma once

/// \file
/// Turns a list of layers into one `torch::nn::Module`.

#include <braid/nn/layer.h>

#include <map>

namespace braid {

/// A list of layers as one ordinary module, in which each layer's module is a child with the layer's name. The
/// constructor builds every deferred layer.
class Sequence : public torch::nn::Module {
 public:
  /// Builds the layers, and registers their modules as children.
  explicit Sequence(Layers layers);

  /// Takes the first layer's inputs, and then each of `named_inputs`. Returns the last layer's outputs and then, if the
  /// sequence `adds_loss`, the sum of the terms that its layers add to the loss.
  Tensors forward(Tensors inputs) const;

  /// The values that a layer reads and no earlier layer writes, in the order of their first use. Optional values
  /// are left out.
  const std::vector<std::string>& named_inputs() const { return named_inputs_; }

  /// The layers that `forward` runs.
  const Layers& layers() const { return layers_; }

  /// Whether any layer adds to the loss, so that `forward` returns one more tensor.
  bool adds_loss() const;

 private:
  Layers layers_;
  std::vector<std::string> named_inputs_;
};

}  // namespace braid
