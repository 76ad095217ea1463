#include "pipeline/stage.h"

#include "comm/static_graph.h"
#include "nn/layer_state.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>

#include <map>
#include <set>

namespace braid::detail {

Tensors Stage::forward(Tensors inputs, NamedTensors named) const {
  const size_t passed = inputs.size() - arriving.size();
  for (size_t i = 0; i < arriving.size(); ++i) named[arriving[i]] = std::move(inputs[passed + i]);
  inputs.resize(passed);

  Tensors outputs = braid::forward(layers, std::move(inputs), named);
  for (const std::string& value : leaving) outputs.push_back(named.at(value));
  return outputs;
}

std::vector<std::shared_ptr<StepHooks>> Stage::listeners() const {
  std::vector<std::shared_ptr<StepHooks>> all;
  std::set<const StepHooks*> seen;
  for (const Layer& layer : layers) {
    for (const auto& listener : state_of(layer).listeners) {
      if (seen.insert(listener.get()).second) all.push_back(listener);
    }
  }
  return all;
}

void Stage::agree_on_gradients(const Tensors& outputs, Tensors& gradients) const {
  for (const Group& axis : state_of(layers.front()).token_axes) {
    at::Tensor present = at::empty({std::ssize(gradients)}, at::kByte);
    std::ranges::transform(gradients, present.mutable_data_ptr<uint8_t>(), &at::Tensor::defined);
    if (!StaticGraph::recall(fmt::format("the gradients of a stage on '{}'", axis.name()), present, present))
      axis.all_reduce(present, Reduce::Max).wait();
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined() || present.const_data_ptr<uint8_t>()[i] == 0 || !outputs[i].requires_grad()) continue;
      const Edge edge = gradient_edge(outputs[i]);
      gradients[i] = edge.function->input_metadata(edge.input_nr).zeros_like();
    }
  }
}

std::vector<Stage> connect_stages(Stages stages) {
  std::vector<Stage> connected;
  std::set<std::string> layer_names;
  std::map<std::string, size_t> reached;  // The last stage that each written value has been routed to.
  for (Layers& layers : stages) {
    const size_t here = connected.size();
    const auto route_here = [&](const std::string& value) {
      const auto written = reached.find(value);
      if (written == reached.end()) return;
      for (size_t& stage = written->second; stage < here; ++stage) {
        connected[stage].leaving.push_back(value);
        connected[stage + 1].arriving.push_back(value);
      }
    };
    for (const Layer& layer : connected.emplace_back(Stage{.layers = std::move(layers)}).layers) {
      if (!layer_names.insert(layer.name()).second) {
        throw UsageError("two layers are named '{}'; give each its own name", layer.name());
      }
      std::ranges::for_each(layer.reads(), route_here);
      for (const std::string& value : layer.writes()) reached[value] = here;
      if (layer.adds_loss()) reached.try_emplace(kAddedLoss, here);
    }
    route_here(kAddedLoss);
  }
  if (reached.contains(kAddedLoss)) connected.back().leaving.emplace_back(kAddedLoss);
  return connected;
}

}  // namespace braid::detail
