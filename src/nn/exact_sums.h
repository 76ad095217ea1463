#pragma once

// Sums of gradients that do not depend on their order. Each term is rounded to a multiple of 2^-42 and added as a
// double. As long as no sum can reach 2^11, all 53 bits of each are exact, so any grouping by microbatch, stage or rank
// gives the same bits, and any backend can do the adding.

#include <braid/nn/parameter.h>

#include <cstdint>
#include <functional>

namespace braid {

/// Ends a step of layers that were sharded with `exact_terms`: rounds each gradient to its parameter's dtype. Returns
/// the `gradient_norm`, which is the same in every layout as well. Collective over `world`.
double round_exact_gradients(const Parameters& parameters, const Group& world);

namespace detail {

/// Adds `term` to `sum`, which may be undefined. Throws an Error that names the parameter if `terms` like it could
/// overflow.
void add_exactly(at::Tensor& sum, const at::Tensor& term, int64_t terms, const std::string& name);

using GradientSink = std::function<void(const at::Tensor& gradient)>;

/// Takes each use of a leaf, among the nodes from `first_node` on that `outputs` lead to, and hands its gradient to the
/// sink that `sink_for` returns, if any. Autograd would add the uses of a tied weight in float.
void divert_gradients(const Tensors& outputs, uint64_t first_node,
                      const std::function<GradientSink(const at::Tensor& leaf)>& sink_for);

}  // namespace detail
}  // namespace braid
