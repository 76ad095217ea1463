#include <braid/error.h>

#include "comm/nccl/backend.h"

namespace braid {

bool built_with_cuda() { return false; }

int gpu_count() { return 0; }

GpuProperties gpu_properties(at::Device /*device*/) { return {}; }

int gpu_generation(at::Device /*device*/) { return 0; }

std::string gpu_uuid(at::Device /*device*/) { return ""; }

detail::BackendPointer detail::make_nccl_backend(const Roster& /*roster*/, const std::string& /*key*/) {
  throw UsageError("this braid was built without NCCL; build it with BRAID_CUDA=ON");
}

}  // namespace braid
