#pragma once

#include <braid/nn/hooked.h>
#include <braid/nn/layer.h>
#include <braid/tensor_parallel/loss.h>
#include <braid/tensor_parallel/styles.h>

#include <string>
#include <utility>
#include <vector>

namespace braid {

/// Modules, by their names in the whole model, and their styles. `*` stands for any one part of a name. A module may
/// have several styles, each of which goes around those before it.
using Plan = std::vector<std::pair<std::string, Style>>;

/// Divides the work of a model among the ranks of `group`, in place. Every rank gives it the same inputs, and computes
/// the same loss from its outputs. Parameters take the first rank's values. One that the plan leaves out is replicated.
/// After a backward or a pipeline's step, each parameter's `local().grad()` is its box of one process's gradient.
///
/// `layers` is the *whole* model, of which this builds no deferred layer, so call it before `split`, `recompute` and
/// `fully_shard`. A module whose style communicates must be a layer's own, or be declared as `Hooked`. Collective.
void parallelize(const Layers& layers, const Group& group, const Plan& plan);
void parallelize(const Layer& model, const Group& group, const Plan& plan);

}  // namespace braid
