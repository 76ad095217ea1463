#pragma once

/// \file
/// Gradient clipping for a distributed model.

#include <braid/nn/parameter.h>

namespace braid {

/// The 2-norm of the whole model's gradient, in which each element counts once in any layout. The call is collective
/// over `world`, whose ranks together hold the model. Each rank passes the parameters that it has.
double gradient_norm(const Parameters& parameters, const Group& world);

/// The square of `gradient_norm`, as a double on the device of `world`, for which the host does not wait.
at::Tensor squared_gradient_norm(const Parameters& parameters, const Group& world);

/// The factor that brings a gradient of `norm` down to at most `max_norm`.
double clip_factor(double norm, double max_norm);

/// `clip_grad_norm_` for a distributed model: scales the gradients so that their `gradient_norm` is at most `max_norm`,
/// and returns the norm that they had.
double clip_gradient_norm(const Parameters& parameters, double max_norm, const Group& world);

}  // namespace braid
