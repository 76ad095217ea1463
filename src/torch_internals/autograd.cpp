#include "torch_internals/autograd.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

namespace braid::detail {
namespace {

namespace autograd = torch::autograd;

/// The lock under which a leaf's node adds to its `.grad`, since backward passes on several threads may share a leaf.
struct LeafLock : autograd::AccumulateGrad {
  static std::mutex& of(AccumulateGrad& leaf) { return leaf.*(&LeafLock::mutex_); }
};

/// Whether a gradient sent to `leaf` would be added to `.grad`, with no hook or `autograd::grad` call seeing it first.
bool only_accumulates(autograd::AccumulateGrad& leaf) {
  if (!leaf.variable.requires_grad() || !leaf.tensor_pre_hooks().empty() || !leaf.pre_hooks().empty()) return false;
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (plan == nullptr) return false;
  const auto entry = plan->find(&leaf);
  return plan->empty() || (entry != plan->end() && entry->second.needed_ && !entry->second.captures_);
}

}  // namespace

Edge gradient_edge(const at::Tensor& tensor) {
  return tensor.defined() ? autograd::impl::gradient_edge(tensor) : Edge();
}

Edges gradient_edges(at::TensorList tensors) { return autograd::collect_next_edges(tensors); }

void set_history(const at::Tensor& tensor, const NodePtr& node) { autograd::set_history(tensor, node); }

void set_gradient_edge(const at::Tensor& tensor, Edge edge) {
  autograd::impl::set_gradient_edge(tensor, std::move(edge));
}

NodePtr identity_node(const at::Tensor& input) {
  NodePtr node = make_node<autograd::Identity>();
  node->set_next_edges(gradient_edges(input));
  return node;
}

void cut_edge(Node& node, size_t index) {
  node.next_edges()[index] = Edge();
  // An in-place operation on a view nests a second node, and insists that the two agree.
  if (auto* in_place = dynamic_cast<autograd::CopySlices*>(&node)) cut_edge(*in_place->fn, index);
}

uint64_t next_sequence_number() { return at::sequence_number::peek(); }

const at::Tensor* leaf_of(const Node* node) {
  const auto* accumulator = dynamic_cast<const autograd::AccumulateGrad*>(node);
  return accumulator != nullptr ? &accumulator->variable : nullptr;
}

NodePtr accumulator_of(const at::Tensor& leaf) { return autograd::impl::try_get_grad_accumulator(leaf); }

std::vector<std::unique_ptr<NodePreHook>>& tensor_hooks(const at::Tensor& leaf) { return autograd::impl::hooks(leaf); }

bool only_accumulates(const Node& node, size_t index) {
  auto* const leaf = dynamic_cast<autograd::AccumulateGrad*>(node.next_edge(index).function.get());
  const bool watched = !node.post_hooks().empty() || autograd::AnomalyMode::is_enabled();
  return leaf != nullptr && !watched && only_accumulates(*leaf);
}

bool try_accumulate(const Node& node, size_t index, c10::function_ref<bool(const at::Tensor&)> add) {
  if (!only_accumulates(node, index)) return false;
  auto* const leaf = static_cast<autograd::AccumulateGrad*>(node.next_edge(index).function.get());
  const std::scoped_lock lock(LeafLock::of(*leaf));
  return add(leaf->variable);
}

void run_backward(const Edges& roots, const std::vector<at::Tensor>& gradients) {
  autograd::Engine::get_default_engine().execute(roots, gradients, /*keep_graph=*/false, /*create_graph=*/false,
                                                 /*accumulate_grad=*/true);
}

std::vector<at::Tensor> run_grad(const Edges& roots, const std::vector<at::Tensor>& gradients, const Edges& targets,
                                 bool keep_graph) {
  return autograd::Engine::get_default_engine().execute(roots, gradients, keep_graph, /*create_graph=*/false,
                                                        /*accumulate_grad=*/false, targets);
}

bool in_backward() { return backward_id() != -1; }
int backward_id() { return autograd::get_current_graph_task_id(); }
bool backward_has_targets() { return !autograd::get_current_graph_task_exec_info()->empty(); }
const std::unordered_set<Node*>& backward_nodes() { return *autograd::get_current_graph_task_nodes_in_graph(); }
NodePtr running_node() { return autograd::get_current_node(); }

void queue_backward_callback(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

}  // namespace braid::detail
