#pragma once

#include <braid/checkpoint/failure_saver.h>
#include <braid/models/routing_log.h>
#include <braid/monitor/timeline.h>

#include "job/job.h"
#include "run/bad_steps.h"
#include "run/batch_loader.h"
#include "run/interruptions.h"
#include "run/metrics.h"
#include "run/optimizers.h"

#include <functional>

namespace braid::train {

/// A step's loss or gradient is not finite. All ranks throw this error together.
class StepNotFinite : public Error {
 public:
  using Error::Error;
};

/// One rank of a job. Every rank makes the same calls.
class Trainer {
 public:
  /// `job` must outlive the trainer. The model has no trained weights until `initialize`, or until `state` is loaded.
  Trainer(const Job& job, const Group& world);

  void initialize();
  /// Calls `initialize` or loads the checkpoint that the run branches from, and puts into job.output what the
  /// checkpoints of a new run will depend on.
  void start();
  /// All that a checkpoint needs to resume from here. The state refers to the trainer.
  State state();

  /// The state for a `FailureSaver`, with the last step's metrics. It calls no collective, and throws an Error if this
  /// rank's part of the state is not finite.
  State state_at_failure();

  /// The ranks that hold the same state as this rank.
  Group replicas() const { return mesh_["dp_replicate"]; }

  /// This rank's parameters that are trained.
  const Parameters& parameters() const { return parameters_; }
  /// The biases of this rank's routers.
  NamedTensors biases() const;
  int64_t steps() const { return steps_; }
  /// Whether the last step was skipped because it was not finite.
  bool may_be_diverging() const { return bad_steps_.may_be_diverging(); }
  /// The samples that all ranks together have taken.
  int64_t cursor() const { return cursor_; }
  /// Makes the next step begin at that sample.
  void seek(int64_t cursor) { cursor_ = cursor; }

  /// Throws if this rank cannot read its samples of the next step. It calls no collective, and changes nothing if it
  /// throws.
  void read_next_batch();

  /// Takes one step of training. `inspect` is called while the parameters have their gradients, before clipping. The
  /// state changes only inside the `saver`'s `update`. A step that has no target or is skipped makes no update. Throws
  /// a StepNotFinite if the loss or the norm is not finite, and then `state` is as it was before the step.
  Metrics step(const std::function<void()>& inspect = nullptr, FailureSaver* saver = nullptr);

  /// Throws an Error on all ranks if a weight or a moment of the optimiser is not finite.
  void check_state_is_finite();

  /// The mean loss of each validation set, without dropout. Empty if the job is interrupted meanwhile.
  ValidationLosses validate(Interruptions& interruptions);

 private:
  Range next_batch() const { return job_.batch_at(cursor_); }
  /// The sum of all ranks' losses, on the device. Collective.
  at::Tensor sum_losses(const StepResult& result) const;
  /// Fills in the sum of the losses, the gradient's norm and the experts' loads. This is the one place in a step where
  /// the host waits for its GPU.
  void read_results(const StepResult& result, const RoutingLog& routing, Metrics& metrics) const;
  /// The name of the model's first parameter for which `is_bad` holds on any rank. Empty if there is none.
  std::string first_parameter(const std::function<bool(const Optimizer::Slot&)>& is_bad);
  /// Takes the state past the step of `metrics`, which began at `start`.
  void update(const Metrics& metrics, const RoutingLog& routing, Timeline::Clock::time_point start,
              FailureSaver* saver);
  Metrics with_speed(Metrics metrics, Timeline::Clock::time_point start, double peak) const;
  double validation_loss(const ValidationSet& set, Interruptions& interruptions);
  void load_frozen_weights();
  [[noreturn]] void refuse_step(const Metrics& metrics);

  const Job& job_;
  Mesh mesh_;
  Group data_ranks_;
  Group token_ranks_;  // The ranks whose routers get different tokens.
  BatchLoader loader_;
  DistributedModel model_;
  Parameters parameters_;
  Optimizers optimizers_;
  BadSteps bad_steps_;
  Metrics last_step_;  // For `state_at_failure`.
  std::optional<double> peak_tokens_per_second_;
  int64_t steps_ = 0;
  int64_t cursor_ = 0;
};

}  // namespace braid::train
