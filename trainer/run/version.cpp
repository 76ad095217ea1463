#include <braid/comm/gpus.h>
#include <braid/ops/ops.h>
#include <braid/version.h>

#include "run/commands.h"

#include <fmt/format.h>
#include <torch/version.h>

namespace braid::train {

std::string describe_build() {
  return fmt::format("braid {}\nLibTorch {}\nbackends: shm, gloo{}\nSIMD: {}", kVersion, TORCH_VERSION,
                     built_with_cuda() ? ", nccl" : "", ops::simd_target());
}

}  // namespace braid::train
