#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace braid::detail {

/// Adds one forward pass of the router `name` to this thread's `RoutingLog`s. `counts` is [batch, experts], and
/// `balance` is doubles [batch, 2]: each sequence's weighted balance loss, and its weight. The last two tensors may be
/// undefined.
void log_routing(const std::string& name, const at::Tensor& counts, const at::Tensor& balance,
                 const at::Tensor& choices, const at::Tensor& token_mask, const at::Tensor& bias);

}  // namespace braid::detail
