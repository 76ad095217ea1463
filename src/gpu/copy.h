#pragma once

#include "gpu/check.h"

namespace braid::gpu {

/// Does `to[i].copy_(from[i])` for each pair of tensors of one shape, and advances no version. On a GPU, one launch
/// takes all pairs that are contiguous or are matrices of contiguous rows, and that have one dtype or are float32 and
/// bfloat16. The tensors that are not on the CPU must be on one GPU, and no two may overlap unless they are the same.
void copy_all(at::TensorList to, at::TensorList from);

Check& copy_check();

}  // namespace braid::gpu
