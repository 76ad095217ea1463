#pragma once

// Whether a job fits in the memory that it has, by the planner's estimate.

#include <braid/comm/group.h>

#include "job/job.h"

namespace braid::train {

/// The bytes that the tensors of the job's largest rank take at their peak.
double estimate_tensor_bytes(const Job& job);

/// Gives a job on GPUs the largest default microbatch that makes it faster and fits in their free memory. A job with a
/// training.microbatch keeps it, and an opened reproducible job has one.
void fit_microbatch(Job& job);

/// Throws a UsageError if the job cannot fit in this host's memory.
void check_memory(const Job& job);

/// Has rank 0 warn if the job seems not to fit on some host or GPU. Collective.
void warn_if_short_of_memory(const Job& job, const Group& world);

}  // namespace braid::train
