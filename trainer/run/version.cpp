#include <braid/comm/gpus.h>
#include <braid/version.h>

#include "kernels/cpu/kernels.h"
#include "run/commands.h"

#include <fmt/format.h>
#include <torch/version.h>

namespace braid::train {

std::string describe_build() {
  ops::cpu::limit_instructions();
  return fmt::format("braid {}\nLibTorch {}\nbackends: shm, gloo{}\nSIMD: {}", kVersion, TORCH_VERSION,
                     built_with_cuda() ? ", nccl" : "", ops::cpu::target_name());
}

}  // namespace braid::train
