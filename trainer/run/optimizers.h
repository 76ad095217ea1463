#pragma once

#include <braid/checkpoint/state.h>
#include <braid/optim/adamw.h>
#include <braid/optim/muon.h>
#include <braid/pipeline/pipeline.h>

#include "job/job.h"

namespace braid::train {

/// A job's optimisers: AdamW, and with optimizer.name = muon also Muon, for the matrices of the blocks.
class Optimizers {
 public:
  /// For the trainable parameters of this rank's part of the model. Collective. `job` must outlive the optimisers.
  Optimizers(const Job& job, const Pipeline& pipeline, const Group& world);

  /// `Optimizer::prepare_step`, with the job's own options for `step`, whichever ones a checkpoint has loaded.
  void prepare_step(int64_t step, double gradient_scale);
  void finish_step();
  void zero_grad();

  void add_to(State& state);

  /// The slots of both optimisers.
  std::vector<const Optimizer::Slot*> slots();

 private:
  std::vector<Optimizer*> all();

  const Job& job_;
  AdamW adamw_;
  std::optional<Muon> muon_;
};

}  // namespace braid::train
