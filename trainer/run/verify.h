#pragma once

#include <braid/nn/verify.h>

#include "run/routing_check.h"
#include "run/trainer.h"

#include <vector>

namespace braid::train {

/// One step of a job, compared with the same step in one process.
struct StepComparison {
  double loss = 0;
  double plain_loss = 0;
  double norm = 0;
  double plain_norm = 0;
  std::vector<GradientError> errors;          ///< Worst first.
  std::vector<GradientError> routing_errors;  ///< Those of `RoutingCheck::finish`.

  /// Whether the loss, the norm, every gradient and every router are within `tolerance`, relative to one process's.
  bool agrees(double tolerance) const;
};

/// The value of verify.tolerance, with its default.
double verify_tolerance(const Config& config);

/// Trains a job, and repeats each step's forward and backward on rank 0, in float32 with plain ATen operators and
/// without any parallelism. That model starts from its own first weights, and takes the job's after each step.
class Verifier {
 public:
  /// `job` must outlive the verifier. Collective, as `step` is.
  Verifier(const Job& job, const Group& world);

  const Parameters& parameters() const { return trainer_.parameters(); }
  StepComparison step();

 private:
  double plain_backward(int64_t cursor) const;

  const Job& job_;
  Group world_;
  Trainer trainer_;
  Layers plain_;  // Empty but on rank 0.
  std::optional<RoutingCheck> routing_;
};

}  // namespace braid::train
