#pragma once

// job.branch_from: a new run that continues a checkpoint of another run, with its optimiser's state and its place in
// the data. A branch is opened as a resumed run that may change its settings.

#include "job/job.h"

namespace braid::train {

/// Throws a UsageError that names `key` unless `folder` is one checkpoint. For a run's folder, it lists the
/// checkpoints.
void check_is_checkpoint(std::string_view key, const Config::Path& folder);

/// What the job continues: the checkpoint in job.output of `step` or else the newest, or else that of job.branch_from.
/// Throws a UsageError if job.output holds a run that has not branched from there.
std::optional<SavedRun> find_run_to_continue(const Config& config, RunCache& cache, std::optional<int64_t> step);

/// Throws a UsageError if a new branch has no step to take, or if its learning rate would jump unasked.
void check_branch(const SavedRun& parent, const Config& config);

}  // namespace braid::train
