#pragma once

/// \file
/// The decoder's plan for context parallelism.

#include <braid/context_parallel/context_parallel.h>
#include <braid/models/decoder.h>

namespace braid {

/// Returns the model's plan for context parallelism, for a call of `parallelize` after that for tensor parallelism.
/// Every rank passes the whole of the tokens and of each named input. A model that ends in logits returns those of this
/// rank's shard of the sequence. A model that ends in the loss returns the sum over that shard's targets.
Plan decoder_context_plan(const DecoderConfig& config);

}  // namespace braid
