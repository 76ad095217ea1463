#pragma once

// The plain forms of the operators in <braid/ops/experts.h>. What plain.h says holds for these too.

#include <ATen/core/Tensor.h>

namespace braid::ops::detail {

/// Where sorting by expert puts each choice of each token. All are int64.
struct RowOrder {
  at::Tensor counts;  ///< [experts].
  at::Tensor places;  ///< [tokens, active]: the row of each choice, or -1.
  at::Tensor tokens;  ///< [tokens * active]: the token of each row, or -1 behind the sum of the counts.
};

namespace plain {

RowOrder order_by_expert(const at::Tensor& choices, int64_t experts);

/// Returns the rows of `matrix` at `indices`, which may have any shape, and zeros for an index of -1.
at::Tensor rows_at(const at::Tensor& matrix, const at::Tensor& indices);

/// One product for each expert. The host waits for `counts`.
at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts);

at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual);

}  // namespace plain
}  // namespace braid::ops::detail
