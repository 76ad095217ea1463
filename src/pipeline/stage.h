#pragma once

#include <braid/pipeline/split.h>

#include "nn/step_hooks.h"

#include <memory>
#include <string>
#include <vector>

namespace braid::detail {

/// A run of layers as a function from one list of tensors to the next. A list holds what a layer passes to the one
/// after it, and then the named values that are on their way from an earlier stage to a later one. The sum
/// of the terms that layers add to the loss is such a value, and is the only one that leaves the last stage.
struct Stage {
  Layers layers;
  std::vector<std::string> arriving;
  std::vector<std::string> leaving;

  /// `named` has the batch's named inputs.
  Tensors forward(Tensors inputs, NamedTensors named) const;
  /// The listeners of the layers, in order, each once.
  std::vector<std::shared_ptr<StepHooks>> listeners() const;
  /// Backward has collectives along a token axis, so the ranks along it must start from the same outputs. Puts zeros in
  /// place of each of `gradients` that this rank lacks and another has. The call is collective over those axes.
  void agree_on_gradients(const Tensors& outputs, Tensors& gradients) const;
};

/// Finds the named values that cross each cut. Throws a UsageError if two layers have one name.
std::vector<Stage> connect_stages(Stages stages);

}  // namespace braid::detail
