#pragma once

#include <braid/models/decoder.h>
#include <braid/nn/vocabulary_shard.h>

#include "models/projection.h"

namespace braid::detail::decoder {

/// `lm_head`: the projection from the residual stream to the vocabulary.
class Head : public Linear, public VocabularyShard {
 public:
  explicit Head(const Parameter& weight) : Linear(weight), classes_(weight.shape()[0]) {}

  /// Under `LossParallel`, the result has only this rank's classes.
  at::Tensor logits(const at::Tensor& x) { return project(x, this); }

  /// Returns the sum of the cross-entropies of `targets`, over the whole vocabulary.
  at::Tensor loss(const at::Tensor& x, const at::Tensor& targets);

  /// The cost of `loss`.
  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  int64_t classes_;
};

}  // namespace braid::detail::decoder
