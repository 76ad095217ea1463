#pragma once

#include <braid/models/decoder.h>
#include <braid/nn/vocabulary_shard.h>

#include "models/projection.h"

namespace braid::detail::decoder {

/// `lm_head`: the projection from the residual stream to the vocabulary.
class Head : public Linear, public VocabularyShard {
 public:
  Head(const DecoderConfig& config, const Parameter& weight);

  /// Under `LossParallel`, the result has only this rank's classes.
  at::Tensor logits(const at::Tensor& x);

  /// Returns the sum of the cross-entropies of `targets`, over the whole vocabulary.
  at::Tensor loss(const at::Tensor& x, const at::Tensor& targets);

  /// The cost of `loss`.
  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  /// Dividing the input gives the same logits as dividing those, which are many more.
  at::Tensor divided(const at::Tensor& x) const { return divisor_ == 1 ? x : x.div(divisor_); }

  int64_t classes_;
  double divisor_;
  double soft_cap_;
  double z_loss_;
};

}  // namespace braid::detail::decoder
