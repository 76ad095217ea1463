#pragma once

// Which samples each step takes. With training.steps, every batch is full, and may lie in two epochs. With
// training.epochs, the last batch of each epoch is short, so a run that is extended by an epoch takes the steps of one
// that was longer from the start.

#include <braid/tensor_parallel/partition.h>

#include "config/config.h"

namespace braid::train {

/// The samples of the step that begins at sample `cursor` of the run.
Range batch_at(const Config& config, int64_t samples_per_epoch, int64_t cursor);

/// How many steps lead from sample `cursor` to the end of training.epochs.
int64_t steps_to_last_epoch(const Config& config, int64_t samples_per_epoch, int64_t cursor);

}  // namespace braid::train
