#include "models/embeddings.h"

#include <braid/error.h>
#include <braid/models/decoding.h>
#include <braid/ops/ops.h>

#include "models/cost_terms.h"
#include "models/initialization.h"

#include <ATen/ATen.h>

namespace braid::detail::decoder {

at::Tensor TokenEmbeddingImpl::forward(const at::Tensor& tokens) const {
  if (!padding_token_) return ops::embedding(tokens, weight);
  // Under tensor parallelism, the padding row may be another rank's.
  const int64_t row = *padding_token_ - (shard ? shard->first : 0);
  return ops::embedding(tokens, weight, row >= 0 && row < weight.size(0) ? std::optional(row) : std::nullopt);
}

LayerCost TokenEmbeddingImpl::cost(const DecoderConfig& config, const CostSettings& settings) {
  const auto dim = static_cast<double>(config.dim);
  return {.parameters = rank_share(config.vocab_size, settings) * dim,
          .elementwise_flops = dim,
          .written = dim,
          .all_reduced = dim};
}

PositionEmbeddingImpl::PositionEmbeddingImpl(const DecoderConfig& config)
    : Weighted(Parameter({config.max_positions, config.dim}, kUsualInit)),
      family_name_(config.family.name),
      dropout_(register_module("dropout", Dropout(config.embedding_dropout, config.family.names.positions))) {}

at::Tensor PositionEmbeddingImpl::forward(const at::Tensor& x, const at::Tensor& sample_keys) const {
  if (x.dim() != 3 || Decoding::position() + x.size(1) > weight.size(0)) {
    throw UsageError("{} takes a batch of sequences, [batch, seq], of at most {} tokens", family_name_, weight.size(0));
  }
  return dropout_->forward(x + weight.narrow(0, Decoding::position(), x.size(1)), sample_keys);
}

LayerCost PositionEmbeddingImpl::cost(const DecoderConfig& config, const CostSettings& /*settings*/) {
  const auto dim = static_cast<double>(config.dim);
  return {.parameters = static_cast<double>(config.max_positions) * dim, .elementwise_flops = dim, .written = dim};
}

}  // namespace braid::detail::decoder
