#pragma once

/// \file
/// Questions about this host's GPUs that a program can ask without including CUDA's headers.

#include <c10/core/Device.h>

#include <string>

namespace braid {

/// Whether braid was built with BRAID_CUDA=ON. The call does not start CUDA, so a process may still fork after it.
bool built_with_cuda();

/// The number of GPUs that this process can use. It is 0 if braid was built without CUDA.
int gpu_count();

/// `gpu_count`, as a child process finds it. A process that has started CUDA cannot fork ranks that use CUDA, so call
/// this function to choose the number of ranks for `fork_ranks`.
int gpu_count_before_fork();

/// The reason why `gpu_count` is 0, as a clause for an error message.
inline std::string why_no_gpu() {
  return built_with_cuda() ? "this host has no GPU that CUDA can use" : "this braid was built without BRAID_CUDA=ON";
}

/// What `gpu_properties` finds out about one GPU.
struct GpuProperties {
  std::string name;           ///< The product's name, such as "NVIDIA H100 80GB HBM3".
  bool has_bfloat16 = false;  ///< Whether the GPU computes in bfloat16.
  double free_memory = 0;     ///< The bytes that no process holds now.
};
/// Asks CUDA about the GPU `device`. The call starts CUDA in this process.
GpuProperties gpu_properties(c10::Device device);

/// The major number of the GPU's compute capability, such as 9 for an H100. The call starts CUDA in this process.
int gpu_generation(c10::Device device);

/// The UUID of the GPU `device`. All processes see the same UUID, whichever index each has for the GPU.
std::string gpu_uuid(c10::Device device);

}  // namespace braid
