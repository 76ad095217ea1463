#pragma once

// How an adapter gets into its module's forward, which is not virtual in LibTorch.
//
// An adapted weight carries a dispatch key. The key's kernels turn the operators with which a linear module multiplies
// by its weight into `adapted_linear`: `ops::linear`, `ops::packed_linear`, `at::linear`, and `matmul` or `addmm` of
// `weight.t()`. `ops::grouped_linear` gets two more grouped products for each adapter. Every other operator sees the
// plain weight. The adapter therefore runs inside the module's hooks, where tensor parallelism needs it, and also when
// the module is called without its layer.

#include "nn/parameter_state.h"

namespace braid::detail {

void attach_adapter(const Parameter& weight, Adapter adapter);

}  // namespace braid::detail
