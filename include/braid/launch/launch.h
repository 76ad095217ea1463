#pragma once

/// \file
/// Starts the ranks of a job on one host, and reports the job's first failure.

#include <exception>
#include <string>
#include <vector>

namespace braid {

/// How `launch` and `fork_ranks` treat failures and signals.
struct LaunchOptions {
  /// The most times that the launcher restarts all ranks after a failure. It never restarts after exit status 2.
  int max_restarts = 0;
  /// Whether the ranks answer SIGTERM by saving their work. If so, the launcher passes on a signal such as SIGINT or
  /// SIGHUP as SIGTERM, and waits for the ranks until a second Ctrl-C. The job succeeds if all ranks then exit with 0.
  bool orderly_stop = false;
};

/// Runs `ranks` copies of `command` (a program, looked up on the PATH, and its arguments) on this host as one job, like
/// `torchrun --standalone`, and returns when all ranks have ended. The result is 0 if all ranks succeeded, 2 if the
/// first rank to fail exited with 2, 128 + N if the launcher received signal N, and otherwise 1.
///
/// The first failure stops the other ranks, and is the only failure that is printed.
/// No rank outlives the launcher. Throws a UsageError if the program cannot be started.
///
/// To start the running program again, pass "/proc/self/exe".
int launch(int ranks, const std::vector<std::string>& command);
/// Runs a job as the overload without `options` does, with restarts or an orderly stop.
int launch(int ranks, const std::vector<std::string>& command, const LaunchOptions& options);

/// Whether a launcher, braid's or a cluster's, started this process as a rank.
bool launched();

/// Reports the error that ends this process, and returns the status to exit with: 2 for a UsageError, otherwise 1.
/// However many ranks call `report_failure`, only the job's first error is printed, by the launcher or by one rank.
int report_failure(const std::exception& error);

}  // namespace braid
