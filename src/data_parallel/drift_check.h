#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Notices replicas that update their weights differently, as they do when each rank's own loss drives a scheduler.
///
/// Each rank samples a few elements of each parameter, and takes their change since the last check, give or take the
/// rounding in which processors may differ. Replicas agree if those intervals overlap. The intervals travel in an
/// all-reduce that DDP makes anyway.
class DriftCheck {
 public:
  /// Returns this rank's intervals, of which the caller takes the maximum over the ranks.
  at::Tensor sample(const Parameters& parameters);

  /// Throws a UsageError that names a parameter, on every rank alike, if the replicas differ.
  void check(const at::Tensor& maxima, const Group& group) const;

 private:
  Parameters sampled_;
  at::Tensor values_;
};

}  // namespace braid::detail
