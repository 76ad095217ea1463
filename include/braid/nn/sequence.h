#pragma once

#include <braid/nn/layer.h>

#include <map>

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

/// Fills a module that has no submodules yet, by dotted names. LibTorch can find a submodule only by copying all of
/// them.
class ModuleTree {
 public:
  explicit ModuleTree(torch::nn::Module& root) : root_(&root) {}

  /// The module that `name` belongs to, made if need be, and the last part of the name.
  std::pair<torch::nn::Module*, std::string> owner_of(const std::string& name);

  void add(const std::string& name, const std::shared_ptr<torch::nn::Module>& module);

 private:
  torch::nn::Module* root_;
  std::map<std::string, torch::nn::Module*> submodules_;
};

}  // namespace detail
}  // namespace braid
