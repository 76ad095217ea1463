#pragma once

#include "job/saved_run.h"

namespace braid::train {

/// Completes the description of a checkpoint that braid 0.1 saved. That release kept the job's settings only in the
/// run's resolved.toml, and identified the data and the first weights by their first 4,096 elements.
///
/// `run` has what the checkpoint's entries hold, and `data` is its sentence about the data.
SavedRun migrate_from_0_1(SavedRun run, const std::string& data, const Config& config, RunCache& cache);

/// What braid 0.1 stored in place of `origin_of`.
std::string origin_as_in_0_1(const Model& model);

}  // namespace braid::train
