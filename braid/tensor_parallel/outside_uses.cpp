#include <braid/base/error.h>
#include <braid/nn/graph.h>
#include <braid/tensor_parallel/outside_uses.h>

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <unordered_set>

namespace braid::detail {
namespace {

using torch::autograd::Node;

/// Marks the node of one of a model's outputs, and checks each backward that reaches it.
class OutputHook : public torch::autograd::FunctionPreHook {
 public:
  OutputHook(uint64_t first_node, std::shared_ptr<const Parameters> parameters)
      : first_node_(first_node), parameters_(std::move(parameters)) {}

  Tensors operator()(const Tensors& gradients) override {
    // The nodes that `create_graph` makes lead into the model too, and cannot be told from a loss's.
    differentiated_ |= at::GradMode::is_enabled();
    // With several calls of the model in one graph, the first hook to run checks for all.
    const int backward = torch::autograd::get_current_graph_task_id();
    if (checked_backward_ != backward) check(backward);
    return gradients;
  }

 private:
  OutputHook* sibling_on(const Node& node) const {
    for (const auto& hook : node.pre_hooks()) {
      auto* const sibling = dynamic_cast<OutputHook*>(hook.get());
      if (sibling != nullptr && sibling->parameters_ == parameters_) return sibling;
    }
    return nullptr;
  }

  void check(int backward) {
    std::unordered_set<Node*> outside = *torch::autograd::get_current_graph_task_nodes_in_graph();
    outside.insert(torch::autograd::get_current_node().get());  // A lone root is not in that set.

    torch::autograd::edge_list into_model;
    bool differentiated = false;
    std::erase_if(outside, [&](const Node* node) {
      OutputHook* const hook = sibling_on(*node);
      if (hook == nullptr) return false;
      hook->checked_backward_ = backward;
      differentiated |= hook->differentiated_;
      std::ranges::copy(node->next_edges(), std::back_inserter(into_model));
      return true;
    });
    if (differentiated) return;

    std::unordered_set<const Node*> inside;
    for (const NodePtr& node : graph_nodes(into_model)) {
      outside.erase(node.get());
      if (node->sequence_nr() >= first_node_ && sibling_on(*node) == nullptr) inside.insert(node.get());
    }
    for (const Node* node : outside) {
      for (const torch::autograd::Edge& edge : node->next_edges()) {
        if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get())) {
          refuse_if_parameter(leaf->variable);
        } else if (inside.contains(edge.function.get())) {
          throw UsageError(
              "the loss uses a result of {} from inside a tensor-parallel model, whose gradient would count once for "
              "each rank; return that tensor as one more output of the model's last layer",
              edge.function->name());
        }
      }
    }
  }

  void refuse_if_parameter(const at::Tensor& leaf) const {
    const auto found = std::ranges::find_if(*parameters_, [&](const auto& one) { return one.tensor().is_same(leaf); });
    if (found == parameters_->end()) return;
    throw UsageError(
        "the loss uses '{}' outside its tensor-parallel model, which would give a wrong gradient; for an L1 or L2 "
        "penalty, use the optimiser's weight decay, or call backward on the penalty apart from the loss",
        found->name());
  }

  uint64_t first_node_;
  std::shared_ptr<const Parameters> parameters_;
  int checked_backward_ = -1;
  bool differentiated_ = false;
};

}  // namespace

void refuse_outside_uses(const Tensors& outputs, uint64_t first_node,
                         const std::shared_ptr<const Parameters>& parameters) {
  for (const at::Tensor& output : outputs) {
    if (!output.defined() || !output.grad_fn()) continue;
    output.grad_fn()->add_pre_hook(std::make_unique<OutputHook>(first_node, parameters));
  }
}

}  // namespace braid::detail
