#include "autograd/graph.h"

#include <braid/error.h>

#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <unordered_set>

namespace braid::detail {

WeightPass backward_roots(const Tensors& outputs, const Tensors& output_gradients) {
  if (output_gradients.empty() && outputs.size() == 1 && outputs[0].numel() == 1) {
    return backward_roots(outputs, {at::ones_like(outputs[0])});
  }
  if (output_gradients.size() != outputs.size()) {
    throw UsageError("backward needs a gradient for each of the stage's {} outputs, but got {}", outputs.size(),
                     output_gradients.size());
  }
  WeightPass from;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!output_gradients[i].defined() || !needs_gradient(outputs[i])) continue;
    from.roots.push_back(torch::autograd::impl::gradient_edge(outputs[i]));
    from.gradients.push_back(output_gradients[i]);
  }
  return from;
}

std::vector<NodePtr> graph_nodes(const torch::autograd::edge_list& roots) {
  std::vector<NodePtr> nodes;
  std::unordered_set<const torch::autograd::Node*> seen;
  const auto discover = [&](const torch::autograd::edge_list& edges) {
    for (const auto& edge : edges) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second) nodes.push_back(edge.function);
    }
  };
  discover(roots);
  for (size_t next = 0; next < nodes.size();) discover(nodes[next++]->next_edges());
  std::ranges::stable_sort(nodes, {}, [](const NodePtr& node) { return node->topological_nr(); });
  return nodes;
}

Tensors gradients_at(const WeightPass& from, const Tensors& leaves, bool keep_graph) {
  torch::autograd::edge_list edges;
  for (const at::Tensor& leaf : leaves) {
    if (needs_gradient(leaf)) edges.push_back(torch::autograd::impl::gradient_edge(leaf));
  }
  Tensors gradients(leaves.size());
  if (from.roots.empty() || edges.empty()) return gradients;

  Tensors found = torch::autograd::Engine::get_default_engine().execute(
      from.roots, from.gradients, keep_graph, /*create_graph=*/false, /*accumulate_grad=*/false, edges);
  for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
    if (needs_gradient(leaves[i])) gradients[i] = std::move(found[next++]);
  }
  return gradients;
}

}  // namespace braid::detail
