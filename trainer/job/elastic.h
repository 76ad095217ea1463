#pragma once

// A job with a data-parallel degree of `auto`, which runs on as many ranks as its launcher has started.

#include "config/config.h"

namespace braid::train {

/// Gives the degree that is `auto`, if one is, what the other axes leave of the launcher's ranks. Throws a UsageError
/// if that is no whole number.
void resolve_auto_degree(Config& config);

/// Whether a job that a signal has stopped must still end with an error. torchrun stops the ranks of one host when that
/// host leaves, or when it sees another join. The other hosts' torchruns would take a status of 0 for the job's end.
bool must_fail_to_continue(const Config& config);

}  // namespace braid::train
