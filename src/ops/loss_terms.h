#pragma once

#include <braid/ops/ops.h>

#include <optional>

namespace braid::ops::detail {

/// The targets as rows of this rank's weight, and kIgnoreIndex for those of other ranks.
inline at::Tensor own_targets(const at::Tensor& targets, const ClassShard& shard, int64_t rows) {
  const auto own = targets - shard.first;
  return own.masked_fill((own < 0) | (own >= rows), kIgnoreIndex);
}

/// The result and the gradient of `linear_cross_entropy`, from the `logits` and the checked `targets`. `terms` is a
/// form of `softmax_terms`.
inline at::Tensor cross_entropy_by_terms(const at::Tensor& logits, const at::Tensor& targets,
                                         const std::optional<ClassShard>& shard, double z_loss,
                                         at::Tensor (*terms)(const at::Tensor&, const at::Tensor&)) {
  const auto own = terms(logits, shard ? own_targets(targets, *shard, logits.size(-1)) : targets);
  const auto all = shard ? shard->all_gather(own.detach()) : own.detach().unsqueeze(0);
  const auto logsumexp = all.select(-1, 0).logsumexp(0);
  // Autograd does not see the gather. This term has the gradient that the loss has with respect to this rank's logits.
  const auto share = ((own.select(-1, 0) - logsumexp).exp() * ((logsumexp * (2 * z_loss)) + 1)) - own.select(-1, 1);
  const auto losses = logsumexp - all.select(-1, 1).sum(0) + (share - share.detach());
  return losses.masked_fill(targets == kIgnoreIndex, 0).sum();
}

}  // namespace braid::ops::detail
