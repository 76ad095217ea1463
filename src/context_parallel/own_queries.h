#pragma once

#include "torch_internals/dispatch_modes.h"

namespace braid::detail {

/// While a `WatchingAttention` exists, its thread's calls of `ops::attention` and `scaled_dot_product_attention` follow
/// the modes of context parallelism:
///
/// - Under `ForwardModes::own_queries`, a call on the whole sequence computes only this rank's positions. The others
///   are zeros.
/// - Under `ForwardModes::sequence_split`, a self-attention on this rank's shard throws, since it would miss keys. So
///   does the softmax of one that is written with matrix products.
class WatchingAttention {
 public:
  WatchingAttention();

 private:
  WithDispatchKey key_;
};

}  // namespace braid::detail
