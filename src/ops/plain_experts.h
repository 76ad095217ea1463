#pragma once

// The plain forms of the operators in <braid/ops/experts.h>. What plain.h says holds for these too.

#include "ops/kernels.h"

namespace braid::ops::detail::plain {

RowOrder order_by_expert(const at::Tensor& choices, int64_t experts);

/// Returns the rows of `matrix` at `indices`, which may have any shape, and zeros for an index of -1.
at::Tensor rows_at(const at::Tensor& matrix, const at::Tensor& indices);

/// Reads `counts`, for which the host waits. Throws unless they are sizes of groups within `rows` rows.
std::vector<int64_t> group_sizes(const at::Tensor& counts, int64_t rows);

/// One product for each expert.
at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts);

/// Undefined `weights` stand for ones.
at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual);

}  // namespace braid::ops::detail::plain
