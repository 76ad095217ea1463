#pragma once

/// \file
/// Joining a job: the first call that a distributed program makes.

#include <braid/comm/group.h>

#include <chrono>
#include <cstdint>
#include <string>

namespace braid {

/// The settings of `init`.
struct InitOptions {
  Backend backend = Backend::Auto;  ///< The backend of the world and of the groups that are split from it.
  /// How long a rank waits for another, at the rendezvous or in an operation, before it throws.
  std::chrono::duration<double> timeout = std::chrono::minutes(5);
  /// The number of intra-op threads for the calling thread. 0 means OMP_NUM_THREADS if that is set, and otherwise the
  /// usable cores divided among this host's ranks.
  int threads = 0;
  /// The type of device to compute on. With at::kCUDA, each rank of a host takes the host's next GPU, which
  /// `Group::device` returns.
  at::DeviceType device = at::kCPU;
  /// The network interface for traffic between hosts, or several with commas between them. Default: GLOO_SOCKET_IFNAME,
  /// or else the interface that leads to rank 0.
  std::string interface = {};
};

/// Joins the job that this process was started in, and returns the group of all its ranks, named "world", as
/// `init_process_group` does. The variables RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe the job, or else the
/// variables of mpirun (Open MPI, MPICH or Intel MPI) or srun. Without any of them, the job is this one process.
Group init(const InitOptions& options = {});

/// Whether `init` can be given at::kCUDA: braid was built for CUDA, and there is a GPU.
bool cuda_available();

/// Records the training step that this rank is in, so that the message of a failed job can name it.
void note_step(int64_t step);

}  // namespace braid
