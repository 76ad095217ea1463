#include "models/cost_terms.h"

#include <ATen/ceil_div.h>

namespace braid {

double parameter_count(const std::vector<LayerKind>& kinds) {
  double count = 0;
  for (const LayerKind& kind : kinds) {
    const LayerCost cost = kind.cost({});
    count += static_cast<double>(kind.layers.size()) * (cost.parameters - cost.tied_parameters);
  }
  return count;
}

namespace detail::decoder {

double rank_share(int64_t count, const CostSettings& settings) {
  return static_cast<double>(at::ceil_div(count, settings.tp));
}

double stream_share(const DecoderConfig& config, const CostSettings& settings) {
  return settings.sequence_parallel ? rank_share(config.dim, settings) : static_cast<double>(config.dim);
}

LayerCost operator+(LayerCost first, const LayerCost& second) {
  for (const auto term :
       {&LayerCost::parameters, &LayerCost::tied_parameters, &LayerCost::product_flops, &LayerCost::attention_flops,
        &LayerCost::elementwise_flops, &LayerCost::temporary, &LayerCost::written, &LayerCost::recomputed_flops,
        &LayerCost::all_reduced, &LayerCost::expert_parameters, &LayerCost::keys_and_values, &LayerCost::dispatched}) {
    first.*term += second.*term;
  }
  for (size_t mode = 0; mode < first.kept.size(); ++mode) first.kept[mode] += second.kept[mode];
  return first;
}

}  // namespace detail::decoder
}  // namespace braid
