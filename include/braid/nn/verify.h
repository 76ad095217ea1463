#pragma once

/// \file
/// Checks a distributed model against the same model in one process. Each rank of `world` passes its own parameters as
/// `distributed`. Rank 0 passes the parameters of the whole, plain model as `reference`, and the other ranks'
/// `reference` is not read. Parameters are matched by name.

#include <braid/nn/parameter.h>

#include <string>
#include <vector>

namespace braid {

/// How far one parameter's gradient is from the reference's gradient.
struct GradientError {
  std::string name;  ///< The parameter's name in the whole model.
  /// The norm of the gradient's difference from the reference's gradient, divided by the norm of the latter. Where
  /// several ranks hold the same box, the worst of them counts. The error is infinite if no rank holds some part of the
  /// parameter, or if the reference lacks the parameter.
  double relative = 0;
};

/// Returns the error of each parameter's gradient on every rank, worst first. An undefined gradient counts as zeros.
/// The call is collective.
std::vector<GradientError> compare_gradients(const Parameters& distributed, const Parameters& reference,
                                             const Group& world);

/// Gives the reference the distributed model's weights, for the next comparison. The call is collective.
void copy_to_reference(const Parameters& distributed, const Parameters& reference, const Group& world);

}  // namespace braid
