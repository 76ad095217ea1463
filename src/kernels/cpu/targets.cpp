#include "kernels/cpu/targets.h"

#include "kernels/cpu/kernels.h"

#include <hwy/targets.h>

#include <cstdlib>
#include <string_view>

namespace braid::ops::cpu {

void limit_instructions() {
  const char* const variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = variable == nullptr ? "" : variable;
  // A better target has a lower bit.
  if (limit == "avx2") hwy::DisableTargets(HWY_AVX2 - 1);
  if (limit == "default") hwy::DisableTargets(HWY_AVX2 | (HWY_AVX2 - 1));
}

const char* target_name() {
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);
}

bool has_bfloat16_products() {
#if HWY_ARCH_X86
  static const bool has = __builtin_cpu_supports("avx512bf16") && (hwy::SupportedTargets() & HWY_AVX3) != 0;
  return has;
#else
  return false;
#endif
}

}  // namespace braid::ops::cpu
