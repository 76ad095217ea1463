#include "kernels/cpu/processor.h"

#include "kernels/cpu/targets.h"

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

#if HWY_ARCH_X86
bool has_bfloat16_products() {
  static const bool has = __builtin_cpu_supports("avx512bf16") && (hwy::SupportedTargets() & HWY_AVX3) != 0;
  return has;
}

bool product_beats_blas() {
  static const bool beats = __builtin_cpu_is("amd") && (hwy::SupportedTargets() & HWY_AVX2) != 0;
  return beats;
}
#else
bool has_bfloat16_products() { return false; }
bool product_beats_blas() { return false; }
#endif

}  // namespace braid::ops::cpu
