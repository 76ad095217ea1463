#pragma once

#include <braid/comm/group.h>

#include <chrono>
#include <cstdint>
#include <string>

namespace braid {

struct InitOptions {
  Backend backend = Backend::Auto;
  /// How long a rank waits for another, at the rendezvous or in an operation, before it throws.
  std::chrono::duration<double> timeout = std::chrono::minutes(5);
  /// The calling thread's intra-op threads. 0 means OMP_NUM_THREADS if that is set, and otherwise the usable cores
  /// divided among this host's ranks.
  int threads = 0;
  /// With at::kCUDA, a host's ranks take its GPUs in turn. `Group::device` tells which.
  at::DeviceType device = at::kCPU;
  /// The network interface between hosts. By default GLOO_SOCKET_IFNAME, or else the one that leads to rank 0.
  std::string interface = {};
};

/// Joins the job that this process was started in, and returns the group of all its ranks, named "world". The job is
/// that of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or else that of mpirun or srun, or else this one process.
Group init(const InitOptions& options = {});

/// Whether `init` can be given at::kCUDA: braid was built for it, and there is a GPU.
bool cuda_available();

/// Says which step this rank is in, for the message if the job fails.
void note_step(int64_t step);

}  // namespace braid
