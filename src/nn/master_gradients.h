#pragma once

// The way of a gradient from a working copy to its master weight.

#include <braid/nn/parameter.h>

#include "torch_internals/tensor.h"

#include <cstdint>
#include <unordered_map>

namespace braid::detail {

/// The working copy has this as its gradient, so that an optimiser that was given the module's parameters throws. A
/// `zero_grad` on the module removes it, which is how that call is noticed.
at::Tensor working_placeholder(const Parameter& parameter);

/// Drops the master weight's gradient if a `zero_grad` has reached the working copy.
void follow_zero_grad(const Parameter& parameter);

/// Adds a term, of the module's shape, to this rank's own sum of the parameter's gradients. That sum is
/// `local().grad()`, or under FSDP the unsharded gradient.
void add_gradient(const Parameter& parameter, const at::Tensor& term);

/// Makes every gradient that reaches the working copy's leaf go to that sum, in the graphs that hold the leaf now.
void collect_at_leaf(const Parameter& parameter);

/// Makes each use of the working copies, among the nodes from `first_node` to the `outputs`, add its own term to that
/// sum. Autograd would add the uses of a tied weight to each other first, in the working copy's dtype.
void divert_gradients(const std::unordered_map<TensorId, Parameter>& parameters, const Tensors& outputs,
                      uint64_t first_node);

}  // namespace braid::detail
