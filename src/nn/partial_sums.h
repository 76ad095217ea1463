#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Gradients on `partial` axes, such as a weight's that is tied across stages, are summed once a step. What earlier
/// steps left must not be summed again, so call `begin_partial_sums` before a step's first backward: it leaves each
/// finished gradient on only one rank of those axes.
void begin_partial_sums(const Parameters& parameters);

/// Sums the gradients over the partial axes, collectively. A parameter that has none on any rank stays without.
void finish_partial_sums(const Parameters& parameters);

}  // namespace braid::detail
