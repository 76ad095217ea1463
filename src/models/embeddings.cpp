#include "models/embeddings.h"

#include <braid/error.h>
#include <braid/models/decoding.h>
#include <braid/ops/ops.h>

#include "autograd/forward_context.h"
#include "models/cost_terms.h"
#include "models/initialization.h"
#include "ops/segments.h"
#include "ops/sequence_split.h"

#include <ATen/ATen.h>

#include <cmath>

namespace braid::detail::decoder {

TokenEmbeddingImpl::TokenEmbeddingImpl(const DecoderConfig& config, const Parameter& weight)
    : Weighted(weight),
      padding_token_(config.padding_token),
      scales_by_dim_(config.family.scales_embedding),
      multiplier_(config.embedding_multiplier) {}

at::Tensor TokenEmbeddingImpl::forward(const at::Tensor& tokens) const {
  // Under tensor parallelism, the padding row may be another rank's.
  const int64_t row = padding_token_ ? *padding_token_ - (shard ? shard->first : 0) : -1;
  at::Tensor rows =
      ops::embedding(tokens, weight, row >= 0 && row < weight.size(0) ? std::optional(row) : std::nullopt);
  // A tensor, unlike a number, is rounded to the weight's dtype.
  if (scales_by_dim_) rows = rows * rows.new_full({}, std::sqrt(static_cast<double>(weight.size(1))));
  return multiplier_ == 1 ? rows : rows * multiplier_;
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

at::Tensor PositionEmbeddingImpl::forward(const at::Tensor& x, const at::Tensor& sample_keys,
                                          const at::Tensor& positions) const {
  const SequenceSplit* const split = forward_modes().sequence_split.get();
  const auto own = [split](const at::Tensor& whole, int64_t dim) {
    return split == nullptr ? whole : split->own(whole, dim);
  };
  if (x.dim() == 3 && positions.defined()) {
    ops::detail::check_positions_fit(own(positions, 1), x);
    const at::Tensor rows = own(ops::detail::position_rows(positions, weight), 1);
    return dropout_->forward(x + ops::embedding(rows, weight), sample_keys);
  }
  const int64_t length = split != nullptr ? split->length : x.dim() == 3 ? x.size(1) : 0;
  if (x.dim() != 3 || Decoding::position() + length > weight.size(0)) {
    throw UsageError("{} takes a batch of sequences, [batch, seq], of at most {} tokens", family_name_, weight.size(0));
  }
  return dropout_->forward(x + own(weight.narrow(0, Decoding::position(), length), 0), sample_keys);
}

LayerCost PositionEmbeddingImpl::cost(const DecoderConfig& config, const CostSettings& /*settings*/) {
  const auto dim = static_cast<double>(config.dim);
  return {.parameters = static_cast<double>(config.max_positions) * dim, .elementwise_flops = dim, .written = dim};
}

}  // namespace braid::detail::decoder
