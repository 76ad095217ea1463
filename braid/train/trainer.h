#pragma once

#include <braid/optim/adamw.h>
#include <braid/train/job.h>
#include <braid/train/metrics.h>

namespace braid::train {

/// The learning rate of a step, counted from 1. Decay would reach its floor one step after the last.
double learning_rate(const Config& config, int64_t step);

/// One rank of a job. Every rank makes the same calls.
class Trainer {
 public:
  /// `job` must outlive the trainer.
  Trainer(const Job& job, const Group& world);

  const Parameters& parameters() const { return parameters_; }

  /// Adds the gradients of the next global batch to the parameters', and returns its loss.
  double accumulate_gradients();

  /// Takes one step of training. Throws an Error, and leaves the weights alone, if the loss or the norm is not finite.
  Metrics step();

 private:
  const Job& job_;
  Mesh mesh_;
  Group data_ranks_;
  Pipeline pipeline_;
  Parameters parameters_;
  AdamW optimizer_;
  int64_t steps_ = 0;
  int64_t cursor_ = 0;  // The samples that all ranks together have taken.
};

}  // namespace braid::train
