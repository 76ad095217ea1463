#include "data_parallel/gates.h"

#include "torch_internals/autograd.h"

#include <algorithm>
#include <unordered_set>

namespace braid::detail {

struct Gates::Call {
  ShardedLayer::Ptr layer;
  NodePtr exit;
  ShardedLayer::Direction direction{};  // In which a backward through the call moves through the model.
  std::weak_ptr<Call> derivative;       // Lives while a backward with `create_graph` is passing through the call.
  std::unordered_set<const Node*> hooked;
};

namespace {

using GatedCall = std::shared_ptr<Gates::Call>;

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

GatedCall begin_call(ShardedLayer::Ptr layer, const Tensors& inputs, ShardedLayer::Direction direction) {
  const auto exit = make_node<ShardExit>(layer);
  for (const at::Tensor& input : inputs) {
    if (input.defined() && input.requires_grad()) exit->add_next_edge(gradient_edge(input));
  }
  return std::make_shared<Gates::Call>(Gates::Call{std::move(layer), exit, direction});
}

bool add_entrance(const GatedCall& call, Tensors& outputs, bool trains);

/// On each node of a call. Puts an entrance across the node's results, if those have a graph.
struct GateResults : NodePostHook {
  explicit GateResults(GatedCall call) : call(std::move(call)) {}

  Tensors operator()(const Tensors& results, const Tensors& /*gradients*/) override {
    Tensors gated = results;
    if (const GatedCall derivative = call->derivative.lock()) add_entrance(derivative, gated, /*trains=*/false);
    return gated;
  }

  GatedCall call;
};

struct ShardEntrance : Node {
  explicit ShardEntrance(GatedCall call) : call(std::move(call)) {}

  Tensors apply(Tensors&& gradients) override {
    const bool creates_graph = at::GradMode::is_enabled();
    if (creates_graph && !backward_has_targets()) {
      throw UsageError(
          "the gradients of layer '{}' would have a graph, which a reduction would cut; for second derivatives call "
          "torch::autograd::grad instead of backward with create_graph",
          call->layer->name());
    }
    call->layer->enter_backward(call->direction);
    if (creates_graph) {
      hook_nodes();
      add_entrance(derivative(gradients), gradients, call->layer->trains());
    }
    gradients.emplace_back();  // For the exit.
    return std::move(gradients);
  }

  GatedCall derivative(const Tensors& gradients) const {
    if (GatedCall begun = call->derivative.lock()) return begun;
    using enum ShardedLayer::Direction;
    GatedCall next = begin_call(call->layer, gradients, call->direction == Backward ? Forward : Backward);
    // The new nodes lead into the old ones, which must not run without their gates.
    next->exit->add_next_edge({running_node(), 0});
    queue_backward_callback([until_the_end = next] {});
    call->derivative = next;
    return next;
  }

  void hook_nodes() {
    for (std::vector<Node*> pending = {this}; !pending.empty();) {
      const Node* const from = pending.back();
      pending.pop_back();
      for (const Edge& edge : from->next_edges()) {
        Node* const node = edge.function.get();
        // A leaf's node has the greatest number, and so is not in the range either.
        const bool is_inside =
            node != nullptr && call->exit->sequence_nr() < node->sequence_nr() && node->sequence_nr() < sequence_nr();
        if (!is_inside || !call->hooked.insert(node).second) continue;
        node->add_post_hook(std::make_unique<GateResults>(call));
        pending.push_back(node);
      }
    }
  }

  GatedCall call;
};

bool add_entrance(const GatedCall& call, Tensors& outputs, bool trains) {
  std::vector<at::Tensor*> gated;
  const auto select = [&](auto predicate) {
    for (at::Tensor& output : outputs) {
      if (output.defined() && std::invoke(predicate, output)) gated.push_back(&output);
    }
  };
  select(&at::Tensor::requires_grad);
  if (gated.empty() && trains) select(&at::Tensor::is_floating_point);
  if (gated.empty()) return false;

  const auto entrance = make_node<ShardEntrance>(call);
  for (const at::Tensor* output : gated) entrance->add_next_edge(gradient_edge(*output));
  entrance->add_next_edge({call->exit, call->exit->add_input_metadata(*gated.front())});
  for (at::Tensor* output : gated) {
    *output = output->detach();
    set_history(*output, entrance);
  }
  return true;
}

}  // namespace

Gates::Gates(ShardedLayer::Ptr layer, const Tensors& inputs) {
  if (at::GradMode::is_enabled()) call_ = begin_call(std::move(layer), inputs, ShardedLayer::Direction::Backward);
}

bool Gates::attach(Tensors& outputs, bool trains) const { return add_entrance(call_, outputs, trains); }

bool has_earlier_call(const Unit& unit, const Node* exit) {
  if (exit == nullptr) return false;
  return std::any_of(unit.calls.begin(), std::ranges::find(unit.calls, exit),
                     [](Node* earlier) { return backward_nodes().contains(earlier); });
}

}  // namespace braid::detail
