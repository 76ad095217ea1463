#pragma once

#include <braid/comm/group.h>

#include <chrono>

namespace braid {

struct InitOptions {
  Backend backend = Backend::Auto;

  /// How long a rank waits for another, at the rendezvous or in an operation, before it throws.
  std::chrono::duration<double> timeout = std::chrono::minutes(5);

  /// The calling thread's intra-op threads. 0 means OMP_NUM_THREADS if that is set, and otherwise the usable cores
  /// divided among this host's ranks.
  int threads = 0;
};

/// Joins the job that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe, and returns the group of all its ranks,
/// named "world". Without those variables the job is this one process.
Group init(const InitOptions& options = {});

}  // namespace braid
