#pragma once

// How a job evens out its experts' loads.

#include <braid/nn/layer.h>

#include "config/config.h"
#include "hub/model.h"

namespace braid::train {

/// Gives the balance loss that each of the model's routed blocks adds the value 0, and leaves it its gradient. A step's
/// loss is then the cross-entropy, bit for bit.
Layers with_hidden_balance_loss(Layers layers, const Model& model);

/// The value of model.bias_update_rate, with its default.
double bias_update_rate(const Config& config);

/// Throws a UsageError for keys of balancing that would have no effect.
void check_balancing(const Config& config, const Model& model);

}  // namespace braid::train
