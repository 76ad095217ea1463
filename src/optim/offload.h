#pragma once

#include <braid/ops/adamw.h>

namespace braid::detail {

/// The most elements that one transfer takes to the host. With their gradients, they fill 128 MB of pinned memory.
inline constexpr int64_t kOffloadedPiece = 1 << 24;

/// `ops::adamw` for parameters and gradients on a GPU whose moments are on the host. The weights go to the host with
/// their gradients, in pieces, and come back updated. While the host updates one piece, the GPU sends the next.
void adamw_on_host(std::span<const ops::AdamWUpdate> updates, int64_t piece = kOffloadedPiece);

}  // namespace braid::detail
