#pragma once

// A resumed run is the same run, or the user has asked for the change. These are the checks, in the order in which
// `Job::open` makes them.

#include "job/job.h"

namespace braid::train {

/// Throws a UsageError if `job.output` is a model's folder, or holds the checkpoint that `model.path` names. The run
/// would hide the one and delete the other.
void check_output_is_no_input(const Config& config);

/// Throws a UsageError if the job file is the resolved.toml of a run that has been moved or copied, and so names
/// another folder than its own.
void check_output_is_meant(const Config& config);

/// training.dtype, with `auto` decided. A run keeps the dtype of its checkpoint, on whichever device it resumes.
std::string chosen_dtype(const Config& config, const std::optional<SavedRun>& saved);

/// Sets the training.microbatch of a reproducible job that has none, since its bits depend on that: to the saved run's,
/// or else to the default.
void pin_reproducible_microbatch(Config& config, const std::optional<SavedRun>& saved);

/// Whether every step of the job has the learning rate that it had in the saved run.
bool keeps_lr_schedule(const Config& config, const SavedRun& saved);

/// Throws a UsageError unless the saved weights are the job's model: its shape, its first weights, which have that
/// `origin`, and its `tokenizer`. No setting lifts this. Then gives the last three arguments what the saved run knows.
void adopt_saved_model(const SavedRun& saved, const Config& config, Model& model, std::string& origin,
                       TokenizerFiles& tokenizer);

/// Sets the job's `resumption`: the step, and the place in the data, at which it takes up the saved run.
void find_resumption(const SavedRun& saved, Job& job);

/// Throws a UsageError that names each change to the run's data or numbers, unless job.allow_changes is set. Then adds
/// the changes to the report of the job's `resumption`.
void check_changes(const SavedRun& saved, Job& job);

}  // namespace braid::train
