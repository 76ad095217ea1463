#pragma once

/// \file
/// For a program that starts its own ranks, as `braid train` does:
///
///     int main() {
///       return braid::run_program([] { return braid::fork_ranks(4, [] { train(braid::init()); }); });
///     }

#include <braid/launch/launch.h>

#include <functional>

namespace braid {

/// Runs `body` as the whole of a program, and returns the status for `main` to return. An exception, whether `body` or
/// another thread throws it, ends in one message from `report_failure`. So does a failed write to standard output.
///
/// The call prepares the process for a long job: it raises the limit on open files, and makes a write to a closed pipe
/// or past `ulimit -f` fail instead of killing the process. If standard input, output or error is closed, no file that
/// is opened later takes its descriptor.
int run_program(const std::function<int()>& body);

/// Runs `body` on every rank of a job, and returns the job's exit status, as `launch` does.
///
/// If no launcher has started this process, the call forks `ranks` ranks on this host, like
/// `torch.multiprocessing.start_processes` with "fork". The process must not have started threads or CUDA. `check`, if
/// given, runs first in a fork of its own, so it may use both; if it throws, no rank starts.
///
/// If a launcher has started this process, `body` runs as that one rank, and `ranks` and `check` are not used.
///
/// A rank whose `body` throws exits at once, without running destructors. When another rank fails, a rank that is busy
/// or stuck exits within seconds.
int fork_ranks(int ranks, const std::function<void()>& body, const LaunchOptions& options = {},
               const std::function<void()>& check = nullptr);

}  // namespace braid
