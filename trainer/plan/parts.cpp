#include "plan/parts.h"

#include "hub/adapters.h"

namespace braid::train {

FinestLayers finest_layers(const Model& model, const Layers& layers) {
  FinestLayers finest;
  for (const Layer& layer : layers) {
    for (const Layer& part : layer.parts().empty() ? Layers{layer} : layer.parts())
      finest.emplace_back(part, model.kind_of(part.name()));
  }
  return finest;
}

std::vector<StageParts> cut_into_stages(const Model& model, const FinestLayers& finest,
                                        const std::vector<std::string>& split_points) {
  const StageParts empty(model.layer_kinds.size());
  std::vector<StageParts> stages = {empty};
  for (const auto& [layer, kind] : finest) {
    if (stages.size() <= split_points.size() && layer.name() == split_points[stages.size() - 1])
      stages.push_back(empty);
    ++stages.back()[kind];
  }
  return stages;
}

std::vector<PartCost> layer_costs(const Model& model, const Config& config, const Degrees& degrees,
                                  int64_t microbatch) {
  const int64_t tp = degrees.tp;
  const CostSettings settings{.seq_len = config.training.seq_len,
                              .microbatch = microbatch,
                              .tp = tp,
                              .cp = degrees.cp,
                              .ep = degrees.ep,
                              .sequence_parallel = config.parallel.sequence_parallel,
                              .on_gpu = config.on_gpus(),
                              .has_fused_kernels = !config.gpus.use_fallbacks,
                              .element_bytes = config.dtype() == "float32" ? 4 : 2,
                              .trains_weights = config.lora.rank == 0};
  const Adapters adapters(model, config.lora);
  std::vector<PartCost> costs;
  for (const LayerKind& kind : model.layer_kinds) {
    const LayerCost cost = kind.cost(settings);
    costs.push_back(adapters ? PartCost{cost}
                             : PartCost{cost, cost.parameters, cost.expert_parameters, cost.product_flops});
  }
  for (const Projection& projection : adapters.projections()) {
    const size_t kind = model.kind_of(projection.layer);
    const auto layers = static_cast<double>(model.layer_kinds[kind].layers.size());
    const double parameters = adapters.parameter_count(projection, tp, degrees.ep) / layers;
    const auto active = static_cast<double>(projection.active);
    const double flops = 2 * active * adapters.pair_size(projection, tp) / layers;
    PartCost& cost = costs[kind];
    cost.parameters += parameters;
    cost.trained += parameters;
    if (projection.experts > 0) {
      cost.expert_parameters += parameters;
      cost.trained_experts += parameters;
    }
    cost.product_flops += flops;
    cost.weight_flops += flops;
    if (!projection.holds_a()) continue;
    // An adapter keeps the output of its A, and a byte for each element of its input if it has dropout.
    const auto in = static_cast<double>(projection.in) / static_cast<double>(projection.is_rowwise ? tp : 1);
    const double mask = config.lora.dropout > 0 ? in / static_cast<double>(settings.element_bytes) : 0;
    cost.kept[0] += active * (static_cast<double>(config.lora.rank) + mask) / layers;
  }
  return costs;
}

}  // namespace braid::train
