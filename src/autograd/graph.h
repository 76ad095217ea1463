#pragma once

#include <braid/nn/backward.h>

#include "torch_internals/autograd.h"

#include <vector>

namespace braid::detail {

inline bool needs_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

/// The tensor's elements, and its need of a gradient, without its history.
inline at::Tensor new_leaf(const at::Tensor& tensor) { return tensor.detach().requires_grad_(tensor.requires_grad()); }

/// `tensors`, with `function` applied to those that are defined.
template <typename Function>
Tensors each_defined(Tensors tensors, const Function& function) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = function(tensor);
  }
  return tensors;
}

/// The edges at which a backward starts, and the gradient that enters along each.
struct BackwardRoots {
  Edges edges;
  Tensors gradients;
};

/// The roots of a backward from `outputs`. An output that has no gradient, or needs none, is left out.
BackwardRoots backward_roots(const Tensors& outputs, const Tensors& output_gradients);

/// The nodes that can be reached from `roots`, each after all that it leads to.
std::vector<NodePtr> graph_nodes(const Edges& roots);

/// The gradient that flows from `from` into each of `leaves`; undefined for none. Accumulates nothing.
Tensors gradients_at(const BackwardRoots& from, const Tensors& leaves, bool keep_graph);

/// The same with `create_graph`, from `outputs` into `tensors`, which need not be leaves.
Tensors gradients_with_graph(const Tensors& outputs, const Tensors& output_gradients, const Tensors& tensors);

}  // namespace braid::detail
