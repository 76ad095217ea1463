#pragma once

// The one step from tensors to CUDA. driver.cpp takes it, absent.cpp stands in where nvcc has not compiled the kernels,
// and the tests link a mock in place of both.

#include "kernels/cuda/kernels.h"

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace braid::gpu {

/// A tensor whose memory a kernel uses.
struct Operand {
  at::Tensor tensor;
  bool is_read;
  bool is_written;
};

/// Why this build cannot launch braid's own kernels, as a clause. Empty if it can.
std::string why_no_kernels();

/// Enqueues the kernel on the current stream of the operands' GPU.
void enqueue(ops::cuda::Kernel kernel, const std::vector<Operand>& operands);

}  // namespace braid::gpu
