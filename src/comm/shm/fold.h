#pragma once

#include <braid/comm/types.h>

#include "comm/shm/ring.h"

#include <span>

namespace braid::detail::shm {

/// Fills `output` with the elementwise reduction of two or more `sources` of its length, taken from first to last.
/// Half and bfloat16 are accumulated in float. `output` may be one of the sources.
void fold(Bytes output, std::span<const std::byte* const> sources, at::ScalarType type, Reduce reduce);

}  // namespace braid::detail::shm
