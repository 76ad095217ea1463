#include "models/head.h"

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "models/cost_terms.h"
#include "ops/dispatch.h"
#include "ops/loss_chunks.h"
#include "ops/loss_terms.h"
#include "ops/plain.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail::decoder {
Head::Head(const DecoderConfig& config, const Parameter& weight)
    : Linear(weight),
      classes_(config.vocab_size),
      divisor_(config.logit_divisor),
      soft_cap_(config.logit_soft_cap),
      z_loss_(config.z_loss) {}

at::Tensor Head::logits(const at::Tensor& x) {
  return ops::detail::plain::soft_cap(project(divided(x), this), soft_cap_);
}

at::Tensor Head::loss(const at::Tensor& x, const at::Tensor& targets) {
  if (!shard && weight.size(0) != classes_) {
    throw UsageError("lm_head computes the loss, but has only {} of its {} rows; give it the style LossParallel",
                     weight.size(0), classes_);
  }
  if (is_plain()) return ops::linear_cross_entropy(divided(x), weight, targets, shard, soft_cap_, z_loss_);
  if (!shard && z_loss_ == 0) return ops::cross_entropy(logits(x), targets);
  const at::Tensor indices = ops::detail::checked_indices("target", targets, classes_, ops::kIgnoreIndex);
  return ops::detail::cross_entropy_by_terms(logits(x), indices, shard, z_loss_, ops::softmax_terms);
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
