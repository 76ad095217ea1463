// Splitting a backward without repeating work.
//
// The *input side* of the graph is the nodes from which a stage input can be reached. Those among them that also have
// an edge to the other side are the *forks*: a linear layer's node, say. The input pass runs the input side alone,
// notes the gradient that arrives at each fork, and frees every other node as it goes. Then the forks' edges into the
// input side are cut, so the weight pass is one ordinary backward that starts at all the forks. A weight that is used
// twice simply has two forks. A fork that gives its weights' gradients unasked, as a cheap one may, is freed as well.

#include <braid/error.h>
#include <braid/nn/backward.h>

#include "autograd/graph.h"
#include "torch_internals/autograd.h"

#include <algorithm>
#include <unordered_set>

namespace braid {
namespace {

using detail::BackwardRoots;
using detail::Edge;
using detail::Node;

struct Fork {
  std::vector<size_t> weight_edges;
  uintptr_t hook = 0;  // The key of its `NoteOrFree`.
  Tensors arriving;
  Tensors leaving;  // In their place, those along `weight_edges` if it has given them all.
};

// For a node of the input side. One without `weight_edges` has nothing to note.
struct NoteOrFree : detail::NodePostHook {
  NoteOrFree(Node& node, std::shared_ptr<Fork> fork) : node(&node), fork(std::move(fork)) {}

  Tensors operator()(const Tensors& results, const Tensors& gradients) override {
    const auto noted = std::exchange(fork, nullptr);
    if (!noted) return results;
    if (std::ranges::all_of(noted->weight_edges, [&](size_t edge) { return results[edge].defined(); })) {
      for (const size_t edge : noted->weight_edges) noted->leaving.push_back(results[edge]);
      node->release_variables();
    } else {
      noted->arriving = gradients;
    }
    return results;
  }

  Node* node;
  std::shared_ptr<Fork> fork;  // Null once it has run.
};

Tensors leaves_needing_gradients(const Tensors& inputs) {
  Tensors leaves;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!detail::needs_gradient(inputs[i])) continue;
    if (!inputs[i].is_leaf()) {
      throw UsageError("input {} of the stage is not a leaf; run the stage on input.detach().requires_grad_()", i);
    }
    leaves.push_back(inputs[i]);
  }
  return leaves;
}

void run_from(const BackwardRoots& roots) {
  if (!roots.edges.empty()) detail::run_backward(roots.edges, roots.gradients);
}

}  // namespace

Tensors stage_backward(const Tensors& outputs, const Tensors& output_gradients, const Tensors& inputs) {
  for (const at::Tensor& leaf : leaves_needing_gradients(inputs)) leaf.mutable_grad().reset();
  run_from(detail::backward_roots(outputs, output_gradients));

  Tensors gradients(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (detail::needs_gradient(inputs[i])) gradients[i] = std::exchange(inputs[i].mutable_grad(), {});
  }
  return gradients;
}

std::pair<Tensors, WeightPass> backward_inputs(const Tensors& outputs, const Tensors& output_gradients,
                                               const Tensors& inputs) {
  const BackwardRoots from = detail::backward_roots(outputs, output_gradients);
  const std::vector<detail::NodePtr> nodes = detail::graph_nodes(from.edges);

  std::unordered_set<const Node*> input_side;
  for (const at::Tensor& leaf : leaves_needing_gradients(inputs)) {
    if (const auto node = detail::accumulator_of(leaf)) input_side.insert(node.get());
  }
  const auto to_inputs = [&](const Edge& edge) { return input_side.contains(edge.function.get()); };
  const auto to_weights = [&](const Edge& edge) { return edge.is_valid() && !to_inputs(edge); };

  std::vector<std::pair<detail::NodePtr, std::shared_ptr<Fork>>> forks;
  for (const detail::NodePtr& node : nodes) {
    if (std::ranges::none_of(node->next_edges(), to_inputs)) continue;
    input_side.insert(node.get());
    const auto fork = std::make_shared<Fork>();
    for (size_t i = 0; i < node->num_outputs(); ++i) {
      if (to_weights(node->next_edge(i))) fork->weight_edges.push_back(i);
    }
    fork->hook = node->add_post_hook(std::make_unique<NoteOrFree>(*node, fork));
    if (!fork->weight_edges.empty()) forks.emplace_back(node, fork);
  }
  Tensors input_gradients = detail::gradients_at(from, inputs, /*keep_graph=*/true);

  BackwardRoots rest;
  const auto start_at = [&rest](Edge edge, const at::Tensor& gradient) {
    if (!gradient.defined()) return;
    rest.edges.push_back(std::move(edge));
    rest.gradients.push_back(gradient);
  };
  for (size_t i = 0; i < from.edges.size(); ++i) {
    if (to_weights(from.edges[i])) start_at(from.edges[i], from.gradients[i]);
  }
  for (const auto& [node, fork] : forks) {
    for (size_t i = 0; i < fork->leaving.size(); ++i)
      start_at(node->next_edge(fork->weight_edges[i]), fork->leaving[i]);
    for (size_t i = 0; i < node->num_outputs(); ++i) {
      if (to_inputs(node->next_edge(i))) detail::cut_edge(*node, i);
    }
    // With any hook left, the node would not add a weight's gradient to `.grad` inside its product.
    node->del_post_hook(fork->hook);
    // The noted gradients have been through the node's hooks already.
    node->tensor_pre_hooks().clear();
    node->retains_grad_hooks().clear();
    node->pre_hooks().clear();
    for (uint32_t i = 0; i < fork->arriving.size(); ++i) start_at({node, i}, fork->arriving[i]);
  }
  return {std::move(input_gradients), WeightPass{std::make_shared<BackwardRoots>(std::move(rest))}};
}

void backward_weights(WeightPass&& pass) {
  if (const auto roots = std::move(pass.roots)) run_from(*roots);
}

}  // namespace braid
