#pragma once

// What `braid plan` does. This header has no LibTorch in it.

#include "config/config.h"

namespace braid::train {

/// Throws a UsageError unless the job has a model and a number of ranks to plan for.
void check_plan(const Config& config);

/// The number of ranks that `plan` needs on this host to measure the host.
int64_t ranks_to_plan_with(const Config& config);

/// Runs this process's rank of the measurement. Rank 0 then searches, and prints the best layouts.
void plan(const Config& settings, bool as_json);

}  // namespace braid::train
