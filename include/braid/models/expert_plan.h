#pragma once

/// \file
/// The decoder's plan for expert parallelism.

#include <braid/expert_parallel/expert_parallel.h>
#include <braid/models/decoder.h>

namespace braid {

/// Returns the model's plan for expert parallelism, for a call of `parallelize` after that for tensor parallelism. The
/// plan divides the routed experts of every block. Throws a UsageError if the model has none.
Plan decoder_expert_plan(const DecoderConfig& config);

}  // namespace braid
