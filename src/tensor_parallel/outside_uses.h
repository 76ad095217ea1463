#pragma once

// Inside a tensor-parallel model each rank has one term of a gradient, and outside it each has the whole. A loss that
// reaches into the model past its outputs would mix the two, and so count its own gradient once for each rank.

#include "tensor_parallel/region.h"

#include <memory>

namespace braid::detail {

/// Makes a backward throw a UsageError if its loss uses one of a model's parameters, or a tensor from inside the model,
/// other than through the model's outputs.
class OutsideUses {
 public:
  OutsideUses();

  /// Takes in a layer of the model, which is built. The layers keep up the watch without this object.
  void watch(const Layer& layer, const LayerEdge& edge);

  struct Model;

 private:
  std::shared_ptr<Model> model_;
};

}  // namespace braid::detail
