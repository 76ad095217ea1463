#include <braid/nn/sequence.h>

#include "nn/layer_state.h"
#include "nn/module_tree.h"

#include <set>

namespace braid {

Sequence::Sequence(Layers layers) : Module("braid::Sequence"), layers_(std::move(layers)) {
  std::set<std::string> known;
  detail::ModuleTree tree(*this);
  for (const Layer& layer : layers_) {
    tree.add(layer.name(), layer.module().shared_from_this());
    for (const std::string& value : layer.reads()) {
      if (detail::state_of(layer).optional_reads.contains(value)) continue;
      if (known.insert(value).second) named_inputs_.push_back(value);
    }
    known.insert(layer.writes().begin(), layer.writes().end());
  }
}

Tensors Sequence::forward(Tensors inputs) const {
  if (inputs.size() < named_inputs_.size()) {
    throw UsageError("the layers read {} named inputs, but got only {} tensors", named_inputs_.size(), inputs.size());
  }
  NamedTensors named;
  for (auto name = named_inputs_.rbegin(); name != named_inputs_.rend(); ++name) {
    named[*name] = std::move(inputs.back());
    inputs.pop_back();
  }
  return braid::forward(layers_, std::move(inputs), std::move(named));
}

bool Sequence::adds_loss() const { return std::ranges::any_of(layers_, &Layer::adds_loss); }

std::pair<torch::nn::Module*, std::string> detail::ModuleTree::owner_of(const std::string& name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos) return {root_, name};
  const std::string owner = name.substr(0, dot);
  if (!submodules_.contains(owner)) {
    add(owner, originals_ != nullptr ? std::make_shared<torch::nn::Module>((*originals_)[owner]->name())
                                     : std::make_shared<torch::nn::Module>());
  }
  return {submodules_.at(owner), name.substr(dot + 1)};
}

void detail::ModuleTree::add(const std::string& name, const std::shared_ptr<torch::nn::Module>& module) {
  const auto [owner, last] = owner_of(name);
  owner->register_module(last, module);
  for (const auto& item : module->named_modules(name)) submodules_[item.key()] = item.value().get();
}

}  // namespace braid
