#pragma once

/// \file
/// Tensor parallelism by a plan, as with PyTorch's `parallelize_module`.

#include <braid/nn/hooked.h>
#include <braid/nn/layer.h>
#include <braid/tensor_parallel/loss.h>
#include <braid/tensor_parallel/styles.h>

#include <string>
#include <utility>
#include <vector>

namespace braid {

/// Pairs of a module's name in the whole model and a style for that module. `*` stands for any one part of a name. A
/// module may have several styles, each of which goes around the styles before it.
using Plan = std::vector<std::pair<std::string, Style>>;

/// Divides the work of a model among the ranks of `group`, in place. Every rank gives the model the same inputs, and
/// computes the same loss from its outputs. Parameters take the first rank's values, and a parameter that the plan
/// leaves out is replicated. After a backward or a pipeline's step, each parameter's `local().grad()` is its box of the
/// gradient that one process would have.
///
/// `layers` is the *whole* model, with its `read`, `write` and `add_loss` declared, so call `parallelize` before
/// `split`, `recompute` and data parallelism. The call is collective, and builds no deferred layer. A module whose
/// style communicates must be a layer's own module, or be declared as `Hooked`.
void parallelize(const Layers& layers, const Group& group, const Plan& plan);
/// Parallelizes a whole model that is one layer, as the overload for a list of layers does.
void parallelize(const Layer& model, const Group& group, const Plan& plan);

}  // namespace braid
