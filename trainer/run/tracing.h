#pragma once

#include <braid/comm/group.h>

#include "job/job.h"
#include "report/trace.h"

namespace braid::train {

/// Whether the `trace` keys ask for a step of a job that has started at `first_step`.
bool is_traced(const Config& config, int64_t step, int64_t first_step);

/// Ends this thread's tracing, and returns the spans of all ranks on rank 0's clock. Collective. The result is rank
/// 0's.
report::Trace collect_trace(const Job& job, int64_t step, const Group& world);

}  // namespace braid::train
