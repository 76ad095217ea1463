#include "gpu/driver.h"

#include <braid/error.h>

#include <c10/cuda/CUDAGuard.h>

namespace braid::gpu {

std::string why_no_kernels() { return ""; }

void enqueue(ops::cuda::Kernel kernel, const std::vector<Operand>& operands) {
  const at::Device device = operands.front().tensor.device();
  const c10::cuda::CUDAGuard on_device(device);
  if (const char* error = ops::cuda::launch(kernel, c10::cuda::getCurrentCUDAStream(device.index()).stream())) {
    throw Error("CUDA cannot launch the kernel '{}' on {}: {}",
                std::visit([](const auto* arguments) { return arguments->kName; }, kernel), device.str(), error);
  }
}

}  // namespace braid::gpu
