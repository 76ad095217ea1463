#pragma once

#include <exception>
#include <string>
#include <vector>

namespace braid {

/// Runs `ranks` copies of `command` (a program, looked up on the PATH, and its arguments) on this host as one job, and
/// returns when all have ended: 0 if all succeeded, 2 if the first to fail exited with 2, 128 + N if signal N sent to
/// the launcher ended the job, and otherwise 1. The first failure stops the other ranks and is the only one printed.
/// No rank outlives the launcher. Throws a UsageError if the program cannot be started.
///
/// To start the running program again, pass "/proc/self/exe".
int launch(int ranks, const std::vector<std::string>& command);

/// Whether a launcher, ours or a cluster's, started this process as a rank.
bool launched();

/// Reports the error that ends this process, and returns the status to exit with: 2 for a UsageError, otherwise 1.
/// Under `launch` the message goes to the launcher, which prints the job's first; otherwise it goes to stderr.
int report_failure(const std::exception& error);

}  // namespace braid
