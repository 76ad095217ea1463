#pragma once

// Inside a tensor-parallel model each rank has one term of a gradient, and outside it each has the whole. A loss that
// reaches into the model past its outputs would mix the two, and so count its own gradient once for each rank.

#include <braid/nn/parameter.h>

#include <cstdint>
#include <memory>

namespace braid::detail {

/// Makes a backward through `outputs` throw a UsageError if its loss also uses one of the model's `parameters`, or a
/// tensor from inside the model, other than through the model's outputs. The forward that returned `outputs` began at
/// the autograd sequence number `first_node`.
void refuse_outside_uses(const Tensors& outputs, uint64_t first_node,
                         const std::shared_ptr<const Parameters>& parameters);

}  // namespace braid::detail
