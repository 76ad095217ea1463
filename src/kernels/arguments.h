#pragma once

// The arguments that the CPU's kernels and the GPU's have in common.

#include <cstdint>

namespace braid::ops {

/// The activation of a gated MLP's gate.
enum class Gate : uint8_t { Silu, GeluTanh };

/// An AdamW step, with all that is the same for every element worked out.
struct AdamWFactors {
  float grad_scale;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float deviation_scale;  ///< 1 / sqrt(1 - beta2^step)
  float eps;
  float decay;      ///< 1 - lr * weight_decay
  float step_size;  ///< lr / (1 - beta1^step)
};

}  // namespace braid::ops
