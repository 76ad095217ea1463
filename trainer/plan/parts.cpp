#include "plan/parts.h"

#include "autograd/tape.h"

#include <cmath>

namespace braid::train {

std::vector<std::pair<Layer, Part>> finest_layers(const Model& model, const Layers& layers) {
  std::vector<std::pair<Layer, Part>> finest;
  for (const Layer& layer : layers) {
    if (layer.name().starts_with(model.block_prefix)) {
      finest.emplace_back(layer.parts().at(0), Part::Attention);
      finest.emplace_back(layer.parts().at(1), Part::Mlp);
    } else {
      finest.emplace_back(layer, finest.empty()             ? Part::Embedding
                                 : &layer == &layers.back() ? Part::Head
                                                            : Part::Other);
    }
  }
  return finest;
}

ByPart<Demand> demands(const Model& model, const Config& config, int64_t tp, bool on_gpus) {
  const Model::Sizes& sizes = model.sizes;
  const auto share = [tp](int64_t count) { return std::ceil(static_cast<double>(count) / static_cast<double>(tp)); };
  const auto dim = static_cast<double>(sizes.dim);
  const auto length = static_cast<double>(config.training.seq_len);
  const double stream = config.parallel.sequence_parallel ? share(sizes.dim) : dim;
  const double queries = share(sizes.heads) * static_cast<double>(sizes.head_dim);
  const double qkv = queries + (2 * share(sizes.kv_heads) * static_cast<double>(sizes.head_dim));
  const double hidden = share(sizes.ffn);
  const double widened = (sizes.gated ? 2 : 1) * hidden;
  const double classes = share(model.vocabulary);

  // The CPU's kernels compute the results of RMSNorm and SwiGLU again. A GPU keeps those, and the steps towards them.
  const bool lean = sizes.gated && !on_gpus;
  const double normed = lean && (tp == 1 || !config.parallel.sequence_parallel) ? 0 : dim;
  const double activated = lean ? 0 : (sizes.gated ? 2 : 1) * hidden;
  const double scores = sizes.attention_dropout ? 2.25 * share(sizes.heads) * length : 0;
  const double rotated = on_gpus ? qkv : 0;
  const bool keeps_widened = on_gpus || ops::detail::is_worth_taping(sizes.dim, static_cast<int64_t>(widened));

  ByPart<Demand> all{};
  all[Part::Embedding] = {.parameters = classes * dim, .written = dim, .sums = 1};
  all[Part::Attention] = {
      .parameters = (qkv + queries) * dim,
      .attention_flops = 2 * queries * length,
      .kept = {stream + normed + qkv + rotated + queries + scores, stream + qkv + queries + dim, stream},
      .passing = qkv + queries + (2 * dim) + scores,
      .written = (2 * dim) + qkv + rotated + queries + scores,
      .sums = 1};
  all[Part::Mlp] = {.parameters = (widened + hidden) * dim,
                    .kept = {stream + normed + widened + activated, stream + (keeps_widened ? widened : 0) + dim, 0},
                    .passing = widened + (2 * hidden) + dim,
                    .written = (2 * dim) + widened + std::max(activated, hidden),
                    .share_redone = keeps_widened ? 0 : widened / (widened + hidden),
                    .sums = 1};
  // The loss is computed in float32.
  const double logits = classes * (config.training.dtype == "float32" && !on_gpus ? 1 : 2);
  all[Part::Head] = {.parameters = classes * dim,
                     .kept = {stream + normed + logits, stream + normed + logits, stream + normed + logits},
                     .passing = logits * (on_gpus ? 2 : 1),
                     .written = logits};
  for (const Part part : {Part::Attention, Part::Mlp, Part::Head}) all[part].product_flops = 2 * all[part].parameters;
  return all;
}

}  // namespace braid::train
