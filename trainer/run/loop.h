#pragma once

#include <braid/checkpoint/checkpoint.h>

#include "job/run_folder.h"
#include "run/trainer.h"

namespace braid::train {

/// Collective. Takes the job's remaining steps, with their validations and checkpoints. `folder` is held by rank 0
/// alone, which reports.
///
/// A stop signal, or an error in reading the data or writing the log, ends the run after a checkpoint of the last
/// finished step. The error is thrown then.
void run_steps(const Job& job, Trainer& trainer, Checkpoints checkpoints, const std::optional<RunFolder>& folder,
               const Group& world);

}  // namespace braid::train
