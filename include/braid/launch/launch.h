#pragma once

#include <exception>
#include <string>
#include <vector>

namespace braid {

struct LaunchOptions {
  /// How often all ranks are started again after a failure other than bad usage.
  int max_restarts = 0;
  /// Whether the ranks answer SIGTERM by saving their work. They are then sent SIGTERM when the launcher gets a signal
  /// such as SIGINT or SIGHUP, and have all the time that they need, until a second Ctrl-C. The job succeeds if they
  /// do.
  bool orderly_stop = false;
};

/// Runs `ranks` copies of `command` (a program, looked up on the PATH, and its arguments) on this host as one job, and
/// returns when all have ended: 0 if all succeeded, 2 if the first to fail exited with 2, 128 + N if signal N sent to
/// the launcher ended the job, and otherwise 1. The first failure stops the other ranks and is the only one printed.
/// No rank outlives the launcher. Throws a UsageError if the program cannot be started.
///
/// To start the running program again, pass "/proc/self/exe".
int launch(int ranks, const std::vector<std::string>& command);
int launch(int ranks, const std::vector<std::string>& command, const LaunchOptions& options);

/// Whether a launcher, ours or a cluster's, started this process as a rank.
bool launched();

/// Reports the error that ends this process, and returns the status to exit with: 2 for a UsageError, otherwise 1.
/// However many ranks call it, only the job's first cause is printed, by the launcher or by one rank.
int report_failure(const std::exception& error);

}  // namespace braid
