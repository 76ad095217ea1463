#pragma once

// Sums of gradients that do not depend on their order. Each term is rounded to a multiple of 2^-42 and added as a
// double. As long as no sum can reach 2^11, all 53 bits of each are exact, so any grouping by microbatch, stage or rank
// gives the same bits, and any backend can do the adding.

#include <ATen/core/Tensor.h>

#include <string>

namespace braid::detail {

/// Adds `term` to `sum`, which may be undefined. Throws an Error that names the parameter if a sum of `terms` such
/// terms could overflow.
void add_exactly(at::Tensor& sum, const at::Tensor& term, int64_t terms, const std::string& name);

}  // namespace braid::detail
