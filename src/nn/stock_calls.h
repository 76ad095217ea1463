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

/// While the result lives, it holds the factor with which a stock optimiser has last added an update to `shard`, such
/// as SGD's learning rate. It is 0 at first. The factor is seen only if the shard's gradient is marked.
std::shared_ptr<const double> watch_step_size(const at::Tensor& shard);

/// Makes `torch::save`, `torch::load` and `clone` throw for each module of the layer whose own parameters are not what
/// one process would hold.
void guard_serialization(const Layer& layer);

}  // namespace braid::detail
