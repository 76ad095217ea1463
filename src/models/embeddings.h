#pragma once

// The decoder's first layers: the embeddings of tokens and of positions.

#include <braid/models/decoder.h>
#include <braid/nn/dropout.h>
#include <braid/nn/vocabulary_shard.h>

#include "models/projection.h"

#include <optional>
#include <string>

namespace braid::detail::decoder {

class TokenEmbeddingImpl : public Weighted, public VocabularyShard {
 public:
  TokenEmbeddingImpl(const DecoderConfig& config, const Parameter& weight);

  at::Tensor forward(const at::Tensor& tokens) const;

  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  std::optional<int64_t> padding_token_;
  bool scales_by_dim_;
  double multiplier_;
};
using TokenEmbedding = HookedImpl<TokenEmbeddingImpl>;

/// Adds a learned vector for each position to the tokens' embeddings, and applies dropout.
class PositionEmbeddingImpl : public Weighted {
 public:
  explicit PositionEmbeddingImpl(const DecoderConfig& config);

  at::Tensor forward(const at::Tensor& x, const at::Tensor& sample_keys, const at::Tensor& positions) const;

  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  std::string family_name_;
  Dropout dropout_;
};
using PositionEmbedding = HookedImpl<PositionEmbeddingImpl>;

}  // namespace braid::detail::decoder
