#pragma once

// Checks a distributed model against the same model in one process. Each rank of `world` passes its own parameters as
// `distributed`. Rank 0 passes the whole, plain model's as `reference`; that of the others is not looked at. Parameters
// are matched by name.

#include <braid/nn/parameter.h>

#include <string>
#include <vector>

namespace braid {

struct GradientError {
  std::string name;
  /// The norm of the difference from the reference's gradient, over the norm of that. Where ranks hold the same box,
  /// the worst counts. Infinite if some of the parameter is on no rank, or if the reference lacks it.
  double relative = 0;
};

/// The error of each parameter's gradient, worst first; on every rank. No gradient counts as zeros. Collective.
std::vector<GradientError> compare_gradients(const Parameters& distributed, const Parameters& reference,
                                             const Group& world);

/// Gives the reference the distributed model's values, so that the next comparison starts level. Collective.
void copy_to_reference(const Parameters& distributed, const Parameters& reference, const Group& world);

}  // namespace braid
