#pragma once

#include <braid/nn/precision.h>

namespace braid::detail {

/// Throws a UsageError if the precision is none that layers can have.
void check_precision(const Precision& precision);

/// Gives a built layer that precision, and each of `parameters` a master weight as its `local()`. Those
/// parameters are added to `model`, which the layers of one model share.
void apply_precision(Layer& layer, const Parameters& parameters, const Precision& precision,
                     const std::shared_ptr<Parameters>& model = std::make_shared<Parameters>());

}  // namespace braid::detail
