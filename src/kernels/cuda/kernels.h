#pragma once

// braid's own kernels for GPUs. They know nothing of tensors. team.h says how a kernel is written.

#include "kernels/cuda/gated.h"
#include "kernels/cuda/indexed_rows.h"
#include "kernels/cuda/lists.h"
#include "kernels/cuda/norm.h"
#include "kernels/cuda/rope.h"
#include "kernels/cuda/softmax.h"

#include <variant>

namespace braid::ops::cuda {

/// The arguments of one launch of any kernel.
using Kernel =
    std::variant<const RmsNorm*, const RmsNormBackward*, const Rope*, const Gated*, const GatedBackward*,
                 const Softmax*, const Copy*, const SumOfSquares*, const AdamW*, const SumRowsAt*, const DotRowsAt*>;

/// Enqueues the kernel on the `cudaStream_t` of the current GPU. Returns null, or CUDA's description of an error.
const char* launch(Kernel kernel, void* stream);

}  // namespace braid::ops::cuda
