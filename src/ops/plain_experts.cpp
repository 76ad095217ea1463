#include "ops/plain_experts.h"

#include <braid/error.h>

#include "ops/dispatch.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <numeric>
#include <span>
#include <vector>

namespace braid::ops::detail::plain {

RowOrder order_by_expert(const at::Tensor& choices, int64_t experts) {
  const at::Tensor is_none = choices.flatten() < 0;
  const auto [sorted, order] =
      choices.flatten().masked_fill(is_none, experts).sort(std::optional(true), 0, /*descending=*/false);
  const at::Tensor firsts = at::searchsorted(sorted, at::arange(experts + 1, choices.options()));
  const at::Tensor places = at::empty_like(order).scatter(0, order, at::arange(order.numel(), order.options()));
  return {.counts = firsts.slice(0, 1) - firsts.slice(0, 0, experts),
          .places = places.masked_fill(is_none, -1).view_as(choices),
          .tokens = order.div(std::max<int64_t>(choices.size(1), 1), "floor").masked_fill(sorted == experts, -1)};
}

at::Tensor rows_at(const at::Tensor& matrix, const at::Tensor& indices) {
  const at::Tensor source = matrix.size(0) > 0 ? matrix : at::constant_pad_nd(matrix, {0, 0, 0, 1});
  const at::Tensor flat = indices.flatten();
  return source.index_select(0, flat.clamp_min(0))
      .masked_fill((flat < 0).unsqueeze(1), 0)
      .unflatten(0, indices.sizes());
}

std::vector<int64_t> group_sizes(const at::Tensor& counts, int64_t rows) {
  const at::Tensor on_host = counts.cpu().contiguous();
  const std::span sizes(on_host.const_data_ptr<int64_t>(), on_host.numel());
  int64_t sum = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > rows - sum) {
      throw UsageError("grouped_linear's counts must be 0 or more, and sum to at most its {} rows, but are {}", rows,
                       sizes);
    }
    sum += size;
  }
  return {sizes.begin(), sizes.end()};
}

at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  std::vector<at::Tensor> parts;
  // With nothing to multiply, the result must still lead backward to the input and to the weights.
  if (input.is_meta() || input.size(0) == 0 || counts.numel() == 0) {
    for (const at::Tensor& weight : weights) parts.push_back(weight.slice(0, 0, 0).sum(0));
    return at::constant_pad_nd(at::linear(input.slice(0, 0, 0), at::cat(parts)), {0, 0, 0, input.size(0)});
  }
  std::vector<int64_t> sizes = group_sizes(counts, input.size(0));
  const int64_t rest = sizes.emplace_back(input.size(0) - std::reduce(sizes.begin(), sizes.end()));
  const auto groups = input.split_with_sizes(sizes);
  for (const at::Tensor& matrix : at::cat(weights, 1).unbind())
    parts.push_back(at::linear(groups[parts.size()], matrix));
  return at::constant_pad_nd(at::cat(parts), {0, 0, 0, rest});
}

at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual) {
  const at::Tensor terms = widen(rows_at(rows, places));
  const at::Tensor sum = (weights.defined() ? terms * weights.masked_fill(places < 0, 0).unsqueeze(2) : terms).sum(1);
  return residual.defined() ? (sum + residual).to(at::result_type(rows, residual)) : sum.to(rows.scalar_type());
}

}  // namespace braid::ops::detail::plain
