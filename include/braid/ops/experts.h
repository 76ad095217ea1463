#pragma once

/// \file
/// The differentiable operators of a mixture of experts. What ops.h says of its operators holds for these too. No
/// result's shape depends on the routing, so the host need not wait for a GPU, except as `grouped_linear` says.

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace braid::ops {

/// The tokens of a batch, copied once for each expert that they go to, and sorted by expert.
struct SortedTokens {
  /// [tokens * active, dim]: the rows of expert 0 in their tokens' order, then those of expert 1, and so on. The rows
  /// behind the sum of `counts` are zero.
  at::Tensor rows;
  at::Tensor counts;  ///< int64 [experts], on the rows' device: the number of rows of each expert.
  at::Tensor places;  ///< int64 [tokens, active]: the row of each of a token's choices, or -1 where the choice is -1.
};

/// Sorts `input` [tokens, dim] by `choices`, int64 [tokens, active], each of which is an expert's index, or -1 for
/// none.
SortedTokens sort_by_expert(const at::Tensor& input, const at::Tensor& choices, int64_t experts);

/// One matrix product for all experts: the `counts[e]` rows of expert e in `input` [rows, in] are multiplied by
/// `weight[e].T`, for each of `weights` [experts, out, in]. The products are concatenated along the last dimension, as
/// in `packed_linear`. Rows behind the sum of `counts` give zeros. An expert without rows gets a gradient of zeros.
///
/// `counts` is int64 [experts], on the input's device or on the CPU. LibTorch has a grouped kernel for bfloat16 on GPUs
/// of compute capability 9 and 10, with fewer than 1,024 experts. In all other cases a GPU runs one product for each
/// expert, and the host waits for `counts` in forward unless they are on the CPU.
at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts);

/// Returns `counts`, on the CPU if `grouped_linear` would wait for them with this `input`. Several products that share
/// the result then cost one wait.
at::Tensor counts_for_products(const at::Tensor& input, const at::Tensor& counts);

/// Returns [tokens, dim]: for each token, the sum of its `rows` at `places` times its `weights` [tokens, active], plus
/// `residual`, which may be undefined. The sum is taken in at least float32, and skips the places that are -1. No
/// row may be at two places.
at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual = {});

}  // namespace braid::ops
