#pragma once

// The planner sees a model as counts of the kinds of layer that the model reports. A kind is an index into
// `Model::layer_kinds`.

#include "hub/model.h"

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace braid::train {

/// The model's layers, with each block as its parts, and the kind of each.
using FinestLayers = std::vector<std::pair<Layer, size_t>>;

/// Builds no layer.
FinestLayers finest_layers(const Model& model, const Layers& layers);

/// How many layers of each kind a stage has.
using StageParts = c10::SmallVector<int, 8>;

std::vector<StageParts> cut_into_stages(const Model& model, const FinestLayers& finest,
                                        const std::vector<std::string>& split_points);

/// The cost of a layer with the job's LoRA adapters, which are spread evenly over the layers of a kind.
struct PartCost : LayerCost {
  double trained = 0;          ///< How many of `parameters` are trained.
  double trained_experts = 0;  ///< How many of `expert_parameters` are trained.
  double weight_flops = 0;     ///< The FLOPs of a token's products for the gradients of those.
};

/// Returns the cost of a layer of each kind, in the job's settings but for `degrees` and `microbatch`.
std::vector<PartCost> layer_costs(const Model& model, const Config& config, const Degrees& degrees = {},
                                  int64_t microbatch = 1);

}  // namespace braid::train
