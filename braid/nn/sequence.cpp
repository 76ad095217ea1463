#include <braid/nn/sequence.h>

#include <set>

namespace braid {

Sequence::Sequence(Layers layers) : Module("braid::Sequence"), layers_(std::move(layers)) {
  std::set<std::string> known;
  for (const Layer& layer : layers_) {
    const auto [owner, name] = detail::owner_of(*this, layer.name());
    owner->register_module(name, layer.module().shared_from_this());
    for (const std::string& value : layer.reads()) {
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
  return braid::forward(layers_, std::move(inputs), named);
}

std::pair<torch::nn::Module*, std::string> detail::owner_of(torch::nn::Module& root, const std::string& name) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos) return {&root, name};
  const std::string first = name.substr(0, dot);
  if (!root.named_children().contains(first)) root.register_module(first, std::make_shared<torch::nn::Module>());
  return owner_of(*root.named_children()[first], name.substr(dot + 1));
}

}  // namespace braid
