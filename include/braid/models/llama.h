#pragma once

/// \file
/// Llama: the decoder's default family.

#include <braid/models/decoder.h>

namespace braid {

/// A `DecoderConfig` describes a Llama unless its `family` is set.
using LlamaConfig = DecoderConfig;

/// Returns the deferred layers `embed_tokens`, `layers.0`..., `norm` and `lm_head`, from tokens [batch, seq] to logits
/// [batch, seq, vocab_size]. Parameters have Hugging Face's names without `model.`.
inline Layers llama_layers(const LlamaConfig& config) { return decoder_layers(config); }

/// Returns the plan for `parallelize`, under which the model returns sharded logits for `parallel_cross_entropy`.
inline Plan llama_plan(const LlamaConfig& config, bool sequence_parallel = true) {
  return decoder_plan(config, sequence_parallel);
}

}  // namespace braid
