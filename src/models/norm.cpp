#include "models/norm.h"

#include <braid/ops/ops.h>

#include "models/cost_terms.h"

namespace braid::detail::decoder {

NormImpl::NormImpl(const DecoderConfig& config)
    : Weighted(Parameter({config.dim}, {.mean = 1}), /*has_bias=*/config.family.norm == Family::Norm::LayerNorm),
      kind_(config.family.norm),
      eps_(config.norm_eps) {}

at::Tensor NormImpl::forward(const at::Tensor& x) const {
  if (kind_ == Family::Norm::RmsNorm) return ops::rms_norm(x, weight, eps_);
  return ops::layer_norm(x, weight, bias, eps_);
}

LayerCost NormImpl::cost(const DecoderConfig& config, const CostSettings& settings) {
  const auto dim = static_cast<double>(config.dim);
  const double input = stream_share(config, settings);
  const bool is_rms = config.family.norm == Family::Norm::RmsNorm;
  // On the CPU the next projection computes RMSNorm's output again, unless that output has been gathered.
  const bool is_gathered = settings.tp > 1 && settings.sequence_parallel;
  const double output = is_rms && !settings.on_gpu && !is_gathered ? 0 : dim;
  return {.parameters = is_rms ? dim : 2 * dim,
          .elementwise_flops = 12 * dim,
          .kept = {input + output, 0, 0},
          .temporary = dim,
          .written = dim};
}

}  // namespace braid::detail::decoder
