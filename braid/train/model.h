#pragma once

#include <braid/nn/layer.h>
#include <braid/train/config.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace braid::train {

/// All that the trainer knows of a model, whatever its architecture: it maps tokens [batch, seq] to logits.
struct Model {
  std::string description;
  int64_t vocabulary = 0;
  double parameter_count = 0;
  std::string block_prefix;  ///< Begins the names of the layers that are worth recomputing.

  /// A new copy as deferred layers, or as one module with submodules of the same names. Neither has values.
  std::function<Layers()> layers;
  std::function<Layer::Body()> module;

  /// Views of the first weights on disk, by parameter name. Null for a model that starts from the seed.
  std::function<NamedTensors()> weights;
};

/// The values of `model.flavour`.
std::vector<std::string> flavour_names();

/// The model that the `model` keys describe. Throws a UsageError if they describe none.
Model make_model(const Config& config);

}  // namespace braid::train
