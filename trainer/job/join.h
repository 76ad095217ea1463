#pragma once

#include <braid/comm/group.h>

#include "job/job.h"

namespace braid::train {

/// Joins the ranks of the job, as its keys say. Throws a UsageError on all if they were given different settings.
Group join_job(const Config& config);

/// Collective. Runs `work`, which calls no collective, while the ranks keep telling each other that they are alive.
/// If it throws on any rank, every rank throws.
void without_timeout(const Group& world, const std::function<void()>& work);

/// Collective. Throws a UsageError on all ranks unless each sees, at its own job.output, the folder that rank 0 holds.
void check_shared_output(const Config& config, const Group& world);

/// Collective. Calls `open` on rank 0, which alone has a `cache`, and then on the other ranks, which only read the
/// cache. A rank may take any time for that without a timeout. Throws a UsageError on all ranks unless they have found
/// the same model, data and schedule at their paths.
Job open_on_all_ranks(const Config& config, const Group& world, std::optional<RunCache>& cache,
                      const std::function<Job(RunCache& cache)>& open);

}  // namespace braid::train
