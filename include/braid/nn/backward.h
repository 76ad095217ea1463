#pragma once

/// \file
/// Backward through one stage of a model, whole or in two passes.
///
/// The stage has computed `outputs` from `inputs`. Each input is a leaf (`x.detach().requires_grad_()`) or needs no
/// gradient. `output_gradients` has a tensor for each output, which is undefined if that output has no gradient. The
/// list may be empty if the stage's one output is a loss. The result has a gradient for each input, which is undefined
/// if the input got none.

#include <braid/comm/types.h>

#include <memory>
#include <utility>

namespace braid {

namespace detail {
struct BackwardRoots;
}  // namespace detail

/// Returns the gradients of the inputs, and adds to the gradients of the parameters.
Tensors stage_backward(const Tensors& outputs, const Tensors& output_gradients, const Tensors& inputs);

/// The part of a backward that `backward_inputs` has left. It keeps only the tensors that the parameters' gradients
/// need.
struct WeightPass {
  /// \private
  std::shared_ptr<const detail::BackwardRoots> roots;
};

/// Returns the gradients of the inputs, and leaves the parameters' gradients for `backward_weights`. The two passes
/// work for any module, and repeat no work. A custom autograd function defers only the work that it skips by
/// `needs_input_grad`. No other backward can use the graph afterwards.
std::pair<Tensors, WeightPass> backward_inputs(const Tensors& outputs, const Tensors& output_gradients,
                                               const Tensors& inputs);

/// Adds to the gradients of the parameters, and frees the rest of the graph.
void backward_weights(WeightPass&& pass);

}  // namespace braid
