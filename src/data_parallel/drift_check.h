#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Notices replicas that update their weights differently, as they do when each rank's own loss drives a scheduler.
///
/// Each rank samples a few elements of each parameter. The ranks compare how the elements have changed since the last
/// sample, give or take the rounding in which processors may differ. On the CPU they do so only if a fingerprint of the
/// elements, which travels beside the gradients, differs. A GPU compares them by itself, in every hundredth reduction,
/// and the host reads the outcome in the next.
class DriftCheck {
 public:
  /// Called in each reduction over the replicas of `group`, on every rank. If the result is defined, it is this rank's
  /// fingerprint, as zeros and ones of which the caller takes the maximum, sum or mean for `check`.
  at::Tensor sample(const Parameters& parameters, const Group& group);

  /// Throws a UsageError that names a parameter, on every rank alike, if the replicas differ. The call is collective.
  void check(const at::Tensor& fingerprints, const Group& group) const;

 private:
  void take_samples(const Parameters& parameters, at::Device device);
  /// Returns for each sampled element whether the ranks have changed it differently. The call is collective.
  at::Tensor compare(const Group& group) const;
  void refuse_drift(const at::Tensor& apart, const Group& group) const;

  int64_t reductions_ = 0;
  Parameters sampled_;
  at::Tensor values_;
  at::Tensor changes_;
  Tensors outcome_;  // Of a comparison on the GPU, once `downloaded_` is done.
  Future downloaded_;
};

}  // namespace braid::detail
