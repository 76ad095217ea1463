// The kernels of a mixture of experts, as calls of LibTorch's public operators. `row_groups` waits for a GPU's counts.

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain_experts.h"

#include <ATen/ATen.h>

namespace braid::ops::detail {

RowGroups Kernels::row_groups(const at::Tensor& counts, const at::Tensor& matrix) const {
  return {plain::group_sizes(counts, matrix.size(0))};
}

void Kernels::multiply_groups(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                              const RowGroups& groups, bool adds) const {
  int64_t first = 0;
  for (int64_t group = 0; group < right.size(0); first += groups.sizes[group++]) {
    const at::Tensor part = output.narrow(0, first, groups.sizes[group]);
    if (part.size(0) > 0) multiply(part, left.narrow(0, first, part.size(0)), right[group], adds ? part : at::Tensor());
  }
  if (!adds && first < output.size(0)) output.slice(0, first).zero_();
}

void Kernels::sum_over_groups(const at::Tensor& total, const at::Tensor& left, const at::Tensor& right,
                              const RowGroups& groups, bool adds) const {
  int64_t first = 0;
  for (int64_t group = 0; group < total.size(0); first += groups.sizes[group++]) {
    const int64_t size = groups.sizes[group];
    const at::Tensor sum = total[group];
    if (size > 0)
      multiply(sum, left.narrow(0, first, size).t(), right.narrow(0, first, size), adds ? sum : at::Tensor());
    if (size == 0 && !adds) sum.zero_();
  }
}

RowOrder Kernels::order_by_expert(const at::Tensor& choices, int64_t experts) const {
  return plain::order_by_expert(choices, experts);
}

at::Tensor Kernels::sum_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                                const at::Tensor& residual) const {
  const bool only_copies = places.size(1) == 1 && !weights.defined() && !residual.defined();
  return only_copies ? plain::rows_at(rows, places.flatten()) : plain::combine_experts(rows, places, weights, residual);
}

at::Tensor Kernels::dot_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& others) const {
  return (plain::rows_at(rows, places) * widen(others).unsqueeze(1)).sum(2).masked_fill_(places < 0, 0);
}

}  // namespace braid::ops::detail
