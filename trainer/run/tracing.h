#pragma once

#include <braid/comm/gpu_timeline.h>
#include <braid/comm/group.h>

#include "job/job.h"
#include "report/trace.h"

namespace braid::train {

/// Whether the `trace` keys ask for a step of a job that has started at `first_step`.
bool is_traced(const Config& config, int64_t step, int64_t first_step);

/// Traces this thread and its GPU, from its construction on.
class StepTracer {
 public:
  explicit StepTracer(Group world);

  /// Ends the tracing, and returns the spans of all ranks on rank 0's clock. Collective. The result is rank 0's.
  report::Trace collect(const Job& job, int64_t step);

 private:
  Group world_;
  std::optional<GpuTimeline> gpu_;
};

}  // namespace braid::train
