#pragma once

/// \file
/// Cuts a list of layers into the stages of a pipeline.

#include <braid/nn/layer.h>

#include <string>
#include <vector>

namespace braid {

/// A model cut into runs of layers. Every rank holds all the stages, but builds only the deferred layers that it runs.
using Stages = std::vector<Layers>;

/// Cuts the model before each layer, or part of a layer, that `points` names in the model's order. The call builds no
/// layer.
Stages split(const Layers& layers, const std::vector<std::string>& points);

/// Cuts the model into `stages` stages, by the layers' costs, so that the costliest stage is as cheap as it can be.
/// The call builds no layer.
Stages balance(const Layers& layers, int stages);

/// `balance` for a schedule with several stages on a rank. `placement` is the rank of each stage, as
/// `Schedule::placement()` returns it. The cut first evens out the ranks' total costs, and gives less weight to even
/// stages.
Stages balance(const Layers& layers, const std::vector<int>& placement);

}  // namespace braid
