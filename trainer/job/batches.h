#pragma once

#include <braid/pipeline/batch.h>
#include <braid/tensor_parallel/partition.h>

#include "job/job.h"

#include <vector>

namespace braid::train {

/// Reads the samples of `range`, which counts over all steps. The targets are the named input `kTargets`, and one that
/// is not trained on is `ops::kIgnoreIndex`. Samples with segments also give `kPositions`. Adds the number of inputs
/// that are padding to `padding`. A model with experts also gets `kTokenMask`, which is 0 for padding, and otherwise
/// numbers the inputs of the whole run from 1, so that a router's choices can be traced to their tokens.
Batch read_batch(const Job& job, const data::Mixture& samples, Range range, int64_t* padding = nullptr);

struct Microbatches {
  std::vector<Batch> batches;
  int64_t padding = 0;  ///< The inputs that only fill up packed samples.
};

/// This rank's microbatches of a global batch.
Microbatches read_microbatches(const Job& job, const data::Mixture& samples, Range global, const Group& data_ranks);

/// The number of the batch's targets that are trained on.
int64_t valid_targets(const Batch& batch);

}  // namespace braid::train
