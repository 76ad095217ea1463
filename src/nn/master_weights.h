#pragma once

#include <braid/nn/precision.h>

namespace braid::detail {

/// Throws a UsageError if the precision is none that layers can have.
void check_precision(const Precision& precision);

/// Gives a built layer that precision, and each of `parameters` a master weight as its `local()`. Those
/// parameters are added to `model`, which the layers of one model share.
void apply_precision(Layer& layer, const Parameters& parameters, const Precision& precision,
                     const std::shared_ptr<Parameters>& model = std::make_shared<Parameters>());

/// Adds a term, of the module's shape, to this rank's own sum of the parameter's gradients. That sum is
/// `local().grad()`, or under FSDP the unsharded gradient.
void add_gradient(const Parameter& parameter, const at::Tensor& term);

}  // namespace braid::detail
