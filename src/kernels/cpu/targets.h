#pragma once

// Include before any Highway header. Leaves AVX-512, AVX2, NEON and the compiler's baseline: the later AVX-512 targets
// add nothing for float32, and the kernels need to know the vector length when they are compiled.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
