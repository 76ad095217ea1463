#pragma once

#include <braid/nn/layer.h>

namespace braid {

/// Layers as one ordinary module, in which their modules have their names. It builds all of them.
class Sequence : public torch::nn::Module {
 public:
  explicit Sequence(Layers layers);

  /// Takes the first layer's inputs, and then each of `named_inputs`.
  Tensors forward(Tensors inputs) const;

  /// The values that a layer reads and no earlier one writes, in the order of their first use.
  const std::vector<std::string>& named_inputs() const { return named_inputs_; }

 private:
  Layers layers_;
  std::vector<std::string> named_inputs_;
};

namespace detail {

/// The module inside `root` that the dotted `name` belongs to, made if need be, and the last part of the name.
std::pair<torch::nn::Module*, std::string> owner_of(torch::nn::Module& root, const std::string& name);

}  // namespace detail
}  // namespace braid
