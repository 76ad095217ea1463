#pragma once

#include <braid/nn/layer.h>

#include <cstdint>

namespace braid {

enum class Recompute : uint8_t {
  None,
  /// Keeps the results of matrix products, convolutions and attention, and computes the rest again: also an
  /// `ops::linear` that widens more than four times, whose result would be half of what a transformer block keeps.
  Selective,
  Full,  ///< Keeps only the layer's inputs.
};

/// Makes the layer drop its activations after forward, and run forward again during backward: once, even if backward
/// is split. The second run sees the random state, the autocast state and the buffers that the first saw, and changes
/// none of them. Apply it before data parallelism. Second derivatives are refused.
void recompute(const Layer& layer, Recompute mode = Recompute::Full);
void recompute(const Layers& layers, Recompute mode = Recompute::Full);

}  // namespace braid
