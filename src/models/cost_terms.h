#pragma once

// What the modules' `cost` functions have in common.

#include <braid/models/decoder.h>

namespace braid::detail::decoder {

/// Returns the largest part of `count` that a tensor-parallel rank holds.
double rank_share(int64_t count, const CostSettings& settings);

/// Returns the elements of the residual stream that a rank holds for each token of the microbatch.
double stream_share(const DecoderConfig& config, const CostSettings& settings);

/// Returns the cost of one module followed by another. Neither may have `backward_done_in_forward`.
LayerCost operator+(LayerCost first, const LayerCost& second);

}  // namespace braid::detail::decoder
