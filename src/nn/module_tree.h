#pragma once

#include <torch/nn/module.h>

#include <map>
#include <string>

namespace braid::detail {

/// Fills a module that has no submodules yet, by dotted names. LibTorch can find a submodule only by copying all of
/// them.
class ModuleTree {
 public:
  using Submodules = torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>>;

  /// A submodule that the tree makes has the class name of its namesake among `originals`, which must outlive the tree.
  explicit ModuleTree(torch::nn::Module& root, const Submodules* originals = nullptr)
      : root_(&root), originals_(originals) {}

  /// The module that `name` belongs to, made if need be, and the last part of the name.
  std::pair<torch::nn::Module*, std::string> owner_of(const std::string& name);

  void add(const std::string& name, const std::shared_ptr<torch::nn::Module>& module);

 private:
  torch::nn::Module* root_;
  const Submodules* originals_;
  std::map<std::string, torch::nn::Module*> submodules_;
};

}  // namespace braid::detail
