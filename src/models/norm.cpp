#include "models/norm.h"

#include <braid/nn/parameter.h>
#include <braid/ops/ops.h>

#include "models/cost_terms.h"

namespace braid::detail::decoder {

NormImpl::NormImpl(const DecoderConfig& config, int64_t width) : kind_(config.family.norm), eps_(config.norm_eps) {
  const Init unit_gain{.mean = kind_ == Family::Norm::OffsetRmsNorm ? 0.0 : 1.0};
  weight_ = register_parameter("weight", Parameter({width}, unit_gain).tensor());
  if (kind_ == Family::Norm::LayerNorm) bias_ = register_parameter("bias", Parameter({width}, Init()).tensor());
}

at::Tensor NormImpl::forward(const at::Tensor& x) const {
  if (!weight_.defined()) return x;
  if (kind_ == Family::Norm::LayerNorm) return ops::layer_norm(x, weight_, bias_, eps_);
  return ops::rms_norm(x, weight_, eps_, weight_offset());
}

std::tuple<at::Tensor, at::Tensor> Norm::add_and_normalise(const at::Tensor& stream, const at::Tensor& update,
                                                           double scale) {
  if (is_rms_norm() && !has_hooks()) return ops::add_rms_norm(stream, update, weight(), eps(), weight_offset(), scale);
  const at::Tensor sum = update.defined() ? stream.add(update, scale) : stream;
  return {sum, forward(sum)};
}

at::Tensor Norm::normalise_and_add(const at::Tensor& stream, const at::Tensor& update, double scale) {
  if (is_rms_norm() && !has_hooks() && scale == 1)
    return ops::rms_norm(update, weight(), eps(), weight_offset(), stream);
  return stream.add(forward(update), scale);
}

LayerCost NormImpl::cost(const DecoderConfig& config, double width, double elements) {
  return {.parameters = config.family.norm == Family::Norm::LayerNorm ? 2 * width : width,
          .elementwise_flops = 12 * elements,
          .kept = {elements, 0, 0},
          .temporary = elements,
          .written = elements};
}

LayerCost NormImpl::input_cost(const DecoderConfig& config, const CostSettings& settings, bool has_norm) {
  const auto dim = static_cast<double>(config.dim);
  if (!has_norm) return {.kept = {dim, 0, 0}};
  // On the CPU the next projection computes RMSNorm's output again, unless that output has been gathered.
  const bool is_gathered = settings.tp > 1 && settings.sequence_parallel;
  const bool is_recomputed = config.family.norm != Family::Norm::LayerNorm && !settings.on_gpu && !is_gathered;
  LayerCost norm = cost(config, dim, dim);
  norm.kept[0] = stream_share(config, settings) + (is_recomputed ? 0 : dim);
  return norm;
}

}  // namespace braid::detail::decoder
