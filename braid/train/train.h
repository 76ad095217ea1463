#pragma once

#include <braid/train/config.h>

namespace braid::train {

/// Makes every check that needs no rank, for a job whose ranks will all run on this host. Throws a UsageError.
void check_local_job(const Config& config);

/// Runs this process's rank of the job to its last step. Rank 0 prints the progress and writes `job.output`.
void train(const Config& config);

}  // namespace braid::train
