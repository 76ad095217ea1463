#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Notices replicas that update their weights differently, as they do when each rank's own loss drives a scheduler.
///
/// Each rank samples a few elements of each parameter, and a fingerprint of those travels beside the gradients. Only if
/// the fingerprints differ do the ranks compare how the elements have changed since the last check, give or take the
/// rounding in which processors may differ.
class DriftCheck {
 public:
  /// Counts a reduction over the replicas of `group`, and returns whether to compare them in it.
  bool is_due(const Group& group);

  /// Returns this rank's fingerprint, as zeros and ones of which the caller takes the maximum, sum or mean.
  at::Tensor sample(const Parameters& parameters);

  /// Throws a UsageError that names a parameter, on every rank alike, if the replicas differ. The call is collective.
  void check(const at::Tensor& fingerprints, const Group& group) const;

 private:
  int64_t reductions_ = 0;
  Parameters sampled_;
  at::Tensor values_;
  at::Tensor changes_;
};

}  // namespace braid::detail
