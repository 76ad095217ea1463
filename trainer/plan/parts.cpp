#include "plan/parts.h"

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

std::vector<LayerCost> layer_costs(const Model& model, const Config& config, int64_t tp, int64_t microbatch) {
  const CostSettings settings{.seq_len = config.training.seq_len,
                              .microbatch = microbatch,
                              .tp = tp,
                              .sequence_parallel = config.parallel.sequence_parallel,
                              .on_gpu = config.on_gpus(),
                              .has_fused_kernels = !config.gpus.use_fallbacks,
                              .element_bytes = config.dtype() == "float32" ? 4 : 2};
  std::vector<LayerCost> costs;
  for (const LayerKind& kind : model.layer_kinds) costs.push_back(kind.cost(settings));
  return costs;
}

}  // namespace braid::train
