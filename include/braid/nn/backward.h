#pragma once

#include <braid/comm/types.h>

#include <torch/csrc/autograd/edge.h>

#include <utility>

/// Backward through one stage of a model, whole or in two passes.
///
/// The stage computed `outputs` from `inputs`, which are leaves (`x.detach().requires_grad_()`) or need no gradient.
/// `output_gradients` has a tensor for each output, undefined for "none"; it may be empty if the one output is a loss.
/// The result has a gradient for each input, undefined where the input got none.
namespace braid {

/// Returns the gradients of the inputs, and adds to those of the parameters.
Tensors stage_backward(const Tensors& outputs, const Tensors& output_gradients, const Tensors& inputs);

/// The part of a backward that `backward_inputs` left. It holds only what the parameters' gradients need, in
/// members that are internal.
struct WeightPass {
  torch::autograd::edge_list roots;
  Tensors gradients;
};

/// Returns the gradients of the inputs, and leaves the parameters' for later. Works for any module, and repeats no
/// work. A custom autograd function defers only what it skips by `needs_input_grad`. It uses up the graph.
std::pair<Tensors, WeightPass> backward_inputs(const Tensors& outputs, const Tensors& output_gradients,
                                               const Tensors& inputs);

/// Adds to the gradients of the parameters, and frees the rest of the graph.
void backward_weights(WeightPass&& pass);

}  // namespace braid
