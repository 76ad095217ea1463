#pragma once

/// \file
/// Activation checkpointing.

#include <braid/nn/layer.h>

#include <cstdint>

namespace braid {

/// What a layer keeps between its forward and its backward.
enum class Recompute : uint8_t {
  None,  ///< The layer keeps all of its activations.
  /// The layer keeps the results of matrix products, convolutions and attention, and computes the rest again. It also
  /// repeats an `ops::linear` that widens more than four times, whose result is half of a transformer block's memory.
  Selective,
  Full,  ///< The layer keeps only its inputs.
};

/// Activation checkpointing: makes the layer drop its activations after forward, and run forward again during backward.
/// The second run happens once, even if backward is split. It sees the random state, the autocast state and the buffers
/// that the first run saw, and changes none of them. `autograd::grad` with `create_graph` keeps the
/// activations of its run for the second derivative.
///
/// Call `recompute` after `parallelize` and before data parallelism. It builds no deferred layer.
void recompute(const Layer& layer, Recompute mode = Recompute::Full);
/// Calls `recompute` on each layer, so each keeps its own inputs.
void recompute(const Layers& layers, Recompute mode = Recompute::Full);

}  // namespace braid
