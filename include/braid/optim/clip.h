#pragma once

#include <braid/nn/parameter.h>

namespace braid {

/// The 2-norm of the whole model's gradient, each element counted once, whatever the layout. Collective over `world`,
/// whose ranks together hold the model; each passes the parameters that it has.
double gradient_norm(const Parameters& parameters, const Group& world);

/// What a gradient of `norm` must be multiplied by to have at most `max_norm`.
double clip_factor(double norm, double max_norm);

/// Scales the gradients so that their `gradient_norm` is at most `max_norm`. Returns the norm that they had.
double clip_gradient_norm(const Parameters& parameters, double max_norm, const Group& world);

}  // namespace braid
