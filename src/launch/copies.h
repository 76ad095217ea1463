#pragma once

#include <braid/launch/launch.h>

#include <functional>

namespace braid::detail {

/// Does what `launch` does, but each rank is a fork of this process that runs `body` and exits with its result. This
/// process must not have threads yet.
int launch_copies(int ranks, const std::function<int()>& body, const LaunchOptions& options);

/// Runs `body` in a fork of this process, and restarts it after a failure. This process is one rank of a job that
/// another launcher has started.
int supervise_self(const std::function<int()>& body, const LaunchOptions& options);

}  // namespace braid::detail
