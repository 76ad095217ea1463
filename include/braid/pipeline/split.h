#pragma once

#include <braid/nn/layer.h>

#include <string>
#include <vector>

namespace braid {

/// A model cut into runs of layers. Every rank holds all of it, but builds only the deferred layers that it runs.
using Stages = std::vector<Layers>;

/// Cuts the model before each layer, or part of one, that `points` names, in the model's order. Builds no layer.
Stages split(const Layers& layers, const std::vector<std::string>& points);

/// Cuts the model into `stages` stages, of which the costliest is as cheap as can be. Builds no layer.
Stages balance(const Layers& layers, int stages);

}  // namespace braid
