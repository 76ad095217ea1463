#pragma once

#include <braid/comm/group.h>
#include <braid/train/job.h>

namespace braid::train {

/// Whether the job computes on GPUs. Throws a UsageError if it is told to, and cannot.
bool uses_gpus(const Config& config);

/// Joins the ranks of the job, as its keys say. Throws a UsageError on all if they were given different settings.
Group join_job(const Config& config);

/// Throws a UsageError on all ranks unless they have found the same model, data and schedule at their paths.
void check_same_inputs(const Job& job, const Group& world);

}  // namespace braid::train
