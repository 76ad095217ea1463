#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Fills `box`, which begins at `offsets` in a tensor of `shape`, with that part of the tensor that `key` draws.
void fill_box(const at::Tensor& box, at::IntArrayRef offsets, at::IntArrayRef shape, const Init& init, uint64_t key);

}  // namespace braid::detail
