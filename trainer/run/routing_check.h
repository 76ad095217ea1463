#pragma once

// `verify` for routers. Two scores of a token may be so close that rounding decides between their experts, and one such
// token changes those experts' gradients by far more than any tolerance. So the reference sends each token where the
// job has sent it, and separately checks that its own scores allow that choice.

#include <braid/nn/verify.h>

#include "run/expert_loads.h"

namespace braid::train {

/// Compares a job's routers with those of the plain model on rank 0. Every rank makes the same calls.
class RoutingCheck {
 public:
  /// `job` must outlive the check. `plain` is empty but on rank 0. A choice is allowed if it is the best one once each
  /// score has moved by at most `tolerance` times the token's largest.
  RoutingCheck(const Job& job, Group world, const Layers& plain, double tolerance);
  RoutingCheck(const RoutingCheck&) = delete;
  RoutingCheck& operator=(const RoutingCheck&) = delete;

  /// Starts to note the job's choices for `samples`.
  void watch_job(Range samples);
  /// Hands those choices to the plain model, and starts to note its loads. Collective.
  void watch_reference();
  /// Updates the plain model's biases. Returns on every rank the errors of each router's choices, loads, balance loss
  /// and bias, worst first. `biases` are this rank's after the job's step. Collective.
  std::vector<GradientError> finish(const Metrics& metrics, const NamedTensors& biases);

 private:
  struct Block {
    std::string name;
    at::Tensor choices;  ///< The job's: a row of -1 for padding, and then a row for each token of the batch.
    double strays = 0;   ///< The tokens whose choices the reference's scores do not allow.
  };

  at::Tensor rows_of(const at::Tensor& token_mask) const;
  at::Tensor follow(Block& block, const Hookable::Forward& top_k, const at::Tensor& scores,
                    const at::Tensor& mask) const;
  double bias_error(const std::string& router, const NamedTensors& biases) const;

  const Job& job_;
  Group world_;
  double tolerance_;
  NamedTensors plain_biases_;
  std::vector<Block> blocks_;
  Range samples_;
  std::optional<RoutingLog> log_;
};

}  // namespace braid::train
