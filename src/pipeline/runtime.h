#pragma once

#include <braid/pipeline/pipeline.h>

#include "pipeline/stage.h"

namespace braid::detail {

/// What a rank needs to run its part of a schedule.
struct Program {
  Group group;
  std::vector<Stage> stages;
  std::vector<int> placement;  ///< The rank of each stage.
  std::vector<schedule::Action> actions;
  bool trains = true;
  Pipeline::Loss loss;

  /// Whether any layer of the model adds to the loss.
  bool adds_loss() const { return !stages.back().leaving.empty(); }
};

/// Runs the actions in order. The result is complete only on the rank of the last stage.
StepResult run_program(const Program& program, const std::vector<Batch>& microbatches, const StepOptions& options);

}  // namespace braid::detail
