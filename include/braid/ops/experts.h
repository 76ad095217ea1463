#pragma once

/// \file
/// The differentiable operators of a mixture of experts. What ops.h says of its operators holds for these too. No
/// result's shape depends on the routing, so the host never waits for a GPU here.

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
at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts);

/// Returns [tokens, dim]: for each token, the sum of its `rows` at `places` times its `weights` [tokens, active], plus
/// `residual`, which may be undefined. The sum is taken in at least float32, and skips the places that are -1.
at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual = {});

}  // namespace braid::ops
