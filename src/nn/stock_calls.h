#pragma once

// Some of LibTorch's own calls assume that one process has the whole model, and would silently give wrong results on a
// part of it. These functions make those calls throw an error that names the call of braid's to use.

#include <braid/nn/layer.h>

namespace braid::detail {

/// Marks the parameter's gradient as a part of the model's. The mark makes `clip_grad_norm_` and LBFGS throw, which
/// would take a local norm, and so does an optimiser whose state `torch::load` has read, which may be another rank's.
/// Every other use of the gradient works as before.
void mark_partial_gradient(const Parameter& parameter);

/// The same, if the parameter is sharded over several ranks.
void mark_gradient_if_sharded(const Parameter& parameter);

/// Makes `torch::save`, `torch::load` and `clone` throw for each module of the layer whose own parameters are not what
/// one process would hold.
void guard_serialization(const Layer& layer);

}  // namespace braid::detail
