#include "models/head.h"

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "models/cost_terms.h"
#include "ops/dispatch.h"
#include "ops/loss_chunks.h"
#include "ops/plain.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail::decoder {
namespace {

/// `ops::cross_entropy` of logits that have only the classes of `shard`. As in `ops::linear_cross_entropy`, every rank
/// gets the whole sum, and needs that sum's whole gradient.
at::Tensor sharded_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, const ops::ClassShard& shard) {
  const at::Tensor indices = ops::detail::checked_indices("target", targets, shard.classes, ops::kIgnoreIndex);
  const at::Tensor columns = indices - shard.first;
  const at::Tensor own =
      ops::softmax_terms(logits, columns.masked_fill((columns < 0) | (columns >= logits.size(-1)), ops::kIgnoreIndex));
  const at::Tensor all = shard.all_gather(own.detach());
  const at::Tensor logsumexp = all.select(-1, 0).logsumexp(0);
  // Autograd does not see the gather. This term has the gradient that the loss has with respect to this rank's logits.
  const at::Tensor surrogate = (own.select(-1, 0) - logsumexp).exp() - own.select(-1, 1);
  const at::Tensor losses = logsumexp - all.select(-1, 1).sum(0) + (surrogate - surrogate.detach());
  return losses.masked_fill(indices == ops::kIgnoreIndex, 0).sum();
}

}  // namespace

Head::Head(const DecoderConfig& config, const Parameter& weight)
    : Linear(weight), classes_(config.vocab_size), divisor_(config.logit_divisor), soft_cap_(config.logit_soft_cap) {}

at::Tensor Head::logits(const at::Tensor& x) {
  return ops::detail::plain::soft_cap(project(divided(x), this), soft_cap_);
}

at::Tensor Head::loss(const at::Tensor& x, const at::Tensor& targets) {
  if (!shard && weight.size(0) != classes_) {
    throw UsageError("lm_head computes the loss, but has only {} of its {} rows; give it the style LossParallel",
                     weight.size(0), classes_);
  }
  if (is_plain()) return ops::linear_cross_entropy(divided(x), weight, targets, shard, soft_cap_);
  return shard ? sharded_cross_entropy(logits(x), targets, *shard) : ops::cross_entropy(logits(x), targets);
}

// `ops::linear_cross_entropy` turns each chunk of logits but the last into gradients during forward. It keeps its
// input, those gradients and the last chunk.
LayerCost Head::cost(const DecoderConfig& config, const CostSettings& settings) {
  const auto dim = static_cast<double>(config.dim);
  const double classes = rank_share(config.vocab_size, settings);
  const double weight = classes * dim;
  const int64_t tokens = std::max<int64_t>(settings.microbatch * at::ceil_div(settings.seq_len, settings.cp), 1);
  const int64_t chunk =
      ops::detail::loss_chunk_tokens(tokens, config.vocab_size, config.dim, settings.on_gpu, settings.trains_weights);
  const int64_t finished_tokens = (tokens - 1) / chunk * chunk;

  const double per_token = 1 / static_cast<double>(tokens);
  const double finished = static_cast<double>(finished_tokens) * per_token;
  const double float32 = 4 / static_cast<double>(settings.element_bytes);
  const double logits = static_cast<double>(chunk) * classes * per_token;
  const double kept = dim + logits + (finished * (settings.on_gpu ? float32 : 1) * dim) +
                      (finished_tokens > 0 && settings.trains_weights ? float32 * weight * per_token : 0);
  // LibTorch's operators take a float32 copy of the logits, and two more for a soft cap.
  const double copies = settings.has_fused_kernels ? 0 : config.logit_soft_cap > 0 ? 3 : 1;
  // On the CPU, LibTorch's product makes a bfloat16 gradient of the weight, which is then widened to be added.
  return {.parameters = weight,
          .tied_parameters = config.tied_head ? weight : 0,
          .product_flops = 2 * weight,
          .kept = {kept, kept, kept},
          .temporary = settings.on_gpu ? copies * float32 * logits : (float32 - 1) * 2 * weight * per_token,
          .written = classes,
          .backward_done_in_forward = finished};
}

}  // namespace braid::detail::decoder
