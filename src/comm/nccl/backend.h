#pragma once

// All that braid needs of CUDA itself. backend.cpp has it, and absent.cpp stands in where braid is built without.

#include "comm/session.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <string>

namespace braid::detail {

bool built_with_cuda();

/// The GPUs that this process can use.
int gpu_count();

double gpu_memory(at::Device device);

inline std::string why_no_gpu() {
  return built_with_cuda() ? "this host has no GPU that CUDA can use" : "this braid was built without BRAID_CUDA=ON";
}

/// Tells a GPU from all others, whichever index each process sees it under.
std::string gpu_identity(at::Device device);

/// NCCL connects the ranks at the first operation, through the session's store under `key`.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const Roster& roster, const std::string& key);

}  // namespace braid::detail
