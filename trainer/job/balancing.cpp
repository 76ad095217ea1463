#include "job/balancing.h"

#include <ATen/ATen.h>

namespace braid::train {

Layers with_hidden_balance_loss(Layers layers, const Model& model) {
  for (Layer& layer : layers) {
    if (!layer.adds_loss() || !model.is_block(layer.name())) continue;
    layer.wrap([](Layer::Forward inner) {
      return [inner = std::move(inner)](Tensors inputs) {
        Tensors outputs = inner(std::move(inputs));
        outputs.back() = outputs.back() - outputs.back().detach();
        return outputs;
      };
    });
  }
  return layers;
}

double bias_update_rate(const Config& config) {
  constexpr double kRateOfDeepSeekV3 = 0.001;
  if (config.given.contains("model.bias_update_rate")) return config.model.bias_update_rate;
  return config.lora.rank > 0 ? 0 : kRateOfDeepSeekV3;
}

void check_balancing(const Config& config, const Model& model) {
  if (config.lora.rank > 0 && bias_update_rate(config) > 0) {
    throw UsageError(
        "model.bias_update_rate = {} would change the routers' biases, which LoRA freezes with the rest of the model; "
        "leave it unset, or set lora.rank to 0",
        config.model.bias_update_rate);
  }
  if (!model.decoder.experts && config.given.contains("metrics.expert_load_interval"))
    throw UsageError("metrics.expert_load_interval is set, but the model has no experts; leave it unset");
}

}  // namespace braid::train
