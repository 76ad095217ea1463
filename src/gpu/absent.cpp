#include <braid/error.h>

#include "gpu/driver.h"

namespace braid::gpu {

std::string why_no_kernels() { return BRAID_WHY_NO_KERNELS; }

void enqueue(ops::cuda::Kernel /*kernel*/, const std::vector<Operand>& /*operands*/) {
  throw Error("no kernel can be launched, since {}", why_no_kernels());
}

}  // namespace braid::gpu
