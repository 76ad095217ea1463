#pragma once

// What the processor can do, and which code is fastest on it. Each answer follows from the kind of processor and never
// from a timing, so every run and rank gets the same numbers.

namespace braid::ops::cpu {

/// Keeps the kernels to the instructions that ATEN_CPU_CAPABILITY allows LibTorch's: `avx2`, `default` or all.
void limit_instructions();

/// The instructions that the kernels then use, such as "AVX2".
const char* target_name();

/// Whether the processor multiplies bfloat16 itself, with AVX-512 BF16. Without that, float32 is many times faster.
bool has_bfloat16_products();

/// Whether these kernels multiply large matrices faster than LibTorch does. They do on AMD's processors. On Intel's,
/// MKL is tuned for the processor, and oneDNN has AMX.
bool product_beats_blas();

}  // namespace braid::ops::cpu
