#include "autograd/graph.h"

#include <braid/error.h>

#include "torch_internals/autograd.h"

#include <ATen/ops/ones_like.h>
#include <torch/autograd.h>

#include <algorithm>
#include <unordered_set>

namespace braid::detail {

BackwardRoots backward_roots(const Tensors& outputs, const Tensors& output_gradients) {
  if (output_gradients.empty() && outputs.size() == 1 && outputs[0].numel() == 1) {
    return backward_roots(outputs, {at::ones_like(outputs[0])});
  }
  if (output_gradients.size() != outputs.size()) {
    throw UsageError("backward needs a gradient for each of the stage's {} outputs, but got {}", outputs.size(),
                     output_gradients.size());
  }
  BackwardRoots from;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!output_gradients[i].defined() || !needs_gradient(outputs[i])) continue;
    from.edges.push_back(gradient_edge(outputs[i]));
    from.gradients.push_back(output_gradients[i]);
  }
  return from;
}

std::vector<NodePtr> graph_nodes(const Edges& roots) {
  std::vector<NodePtr> nodes;
  std::unordered_set<const Node*> seen;
  const auto discover = [&](const Edges& edges) {
    for (const auto& edge : edges) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second) nodes.push_back(edge.function);
    }
  };
  discover(roots);
  for (size_t next = 0; next < nodes.size();) discover(nodes[next++]->next_edges());
  std::ranges::stable_sort(nodes, {}, [](const NodePtr& node) { return node->topological_nr(); });
  return nodes;
}

Tensors gradients_at(const BackwardRoots& from, const Tensors& leaves, bool keep_graph) {
  Edges edges;
  for (const at::Tensor& leaf : leaves) {
    if (needs_gradient(leaf)) edges.push_back(gradient_edge(leaf));
  }
  Tensors gradients(leaves.size());
  if (from.edges.empty() || edges.empty()) return gradients;

  Tensors found = run_grad(from.edges, from.gradients, edges, keep_graph);
  for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
    if (needs_gradient(leaves[i])) gradients[i] = std::move(found[next++]);
  }
  return gradients;
}

Tensors gradients_with_graph(const Tensors& outputs, const Tensors& output_gradients, const Tensors& tensors) {
  Tensors roots;
  Tensors entering;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!output_gradients[i].defined() || !needs_gradient(outputs[i])) continue;
    roots.push_back(outputs[i]);
    entering.push_back(output_gradients[i]);
  }
  Tensors targets;
  std::ranges::copy_if(tensors, std::back_inserter(targets), needs_gradient);
  Tensors gradients(tensors.size());
  if (roots.empty() || targets.empty()) return gradients;

  Tensors found = torch::autograd::grad(roots, targets, entering, /*retain_graph=*/true, /*create_graph=*/true,
                                        /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < tensors.size(); ++i) {
    if (needs_gradient(tensors[i])) gradients[i] = std::move(found[next++]);
  }
  return gradients;
}

}  // namespace braid::detail
