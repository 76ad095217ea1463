#pragma once

// Tells the files that runs write from the user's own, so that a job neither replaces the user's nor trains on a run's.

#include "config/config.h"

namespace braid::train {

/// The metrics, settings, summary, events and traces in the folder `output`, as relative paths.
std::vector<Config::Path> log_files_in(const Config::Path& output);

/// Throws a UsageError if `output` has a file that braid did not write under a name that a run would replace.
void check_no_foreign_files(const Config::Path& output);

/// Whether `entry` is the folder `output`, or is a file or a folder that a run writes there or has written into another
/// run's folder. Such an entry is never taken as data.
bool is_output_of_a_run(const Config::Path& entry, const Config::Path& output);

/// Whether `entry` is a job's redirected output, or a file of a model such as an export. These are no data either,
/// except for a run that began under braid 0.1.
bool is_log_or_model(const Config::Path& entry);

}  // namespace braid::train
