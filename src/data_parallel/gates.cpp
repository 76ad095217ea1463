#include "data_parallel/gates.h"

#include "torch_internals/autograd.h"

#include <algorithm>

namespace braid::detail {
namespace {

struct ShardEntrance : Node {
  explicit ShardEntrance(ShardedLayer::Ptr layer) : layer(std::move(layer)) {}

  Tensors apply(Tensors&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw UsageError("layer '{}' is sharded, and has no second derivative; run backward without create_graph",
                       layer->name());
    }
    layer->enter_backward();
    gradients.emplace_back();  // For the exit.
    return std::move(gradients);
  }

  ShardedLayer::Ptr layer;
};

struct ShardExit : Node {
  explicit ShardExit(ShardedLayer::Ptr owner) : layer(std::move(owner)) {
    for (const auto& unit : layer->units()) unit->calls.push_back(this);
  }
  ~ShardExit() override {
    for (const auto& unit : layer->units()) std::erase(unit->calls, this);
  }

  Tensors apply(Tensors&& /*gradients*/) override {
    layer->leave_backward(this);
    return Tensors(num_outputs());
  }

  ShardedLayer::Ptr layer;
};

}  // namespace

Gates::Gates(ShardedLayer::Ptr layer, const Tensors& inputs) : layer_(std::move(layer)) {
  if (!at::GradMode::is_enabled()) return;
  exit_ = make_node<ShardExit>(layer_);
  for (const at::Tensor& input : inputs) {
    if (input.defined() && input.requires_grad()) exit_->add_next_edge(gradient_edge(input));
  }
}

bool Gates::attach(Tensors& outputs, bool trains) const {
  std::vector<at::Tensor*> gated;
  const auto select = [&](auto predicate) {
    for (at::Tensor& output : outputs) {
      if (output.defined() && std::invoke(predicate, output)) gated.push_back(&output);
    }
  };
  select(&at::Tensor::requires_grad);
  if (gated.empty() && trains) select(&at::Tensor::is_floating_point);
  if (gated.empty()) return false;

  const auto entrance = make_node<ShardEntrance>(layer_);
  for (const at::Tensor* output : gated) entrance->add_next_edge(gradient_edge(*output));
  entrance->add_next_edge({exit_, exit_->add_input_metadata(*gated.front())});
  for (at::Tensor* output : gated) {
    *output = output->detach();
    set_history(*output, entrance);
  }
  return true;
}

bool has_earlier_call(const Unit& unit, const Node* exit) {
  if (exit == nullptr) return false;
  return std::any_of(unit.calls.begin(), std::ranges::find(unit.calls, exit),
                     [](Node* earlier) { return backward_nodes().contains(earlier); });
}

}  // namespace braid::detail
