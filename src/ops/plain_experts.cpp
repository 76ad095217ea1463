#include "ops/plain_experts.h"

#include "ops/dispatch.h"

#include <ATen/ATen.h>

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

at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  const at::Tensor weight = weights.size() == 1 ? weights[0] : at::cat(weights, 1);
  if (input.is_meta()) return at::linear(input, weight.sum(0));
  const at::Tensor on_host = counts.cpu().contiguous();
  std::vector<int64_t> sizes(on_host.const_data_ptr<int64_t>(), on_host.const_data_ptr<int64_t>() + counts.numel());
  const int64_t rest = input.size(0) - on_host.sum().item<int64_t>();
  sizes.push_back(rest);
  const auto parts = input.split_with_sizes(sizes);
  std::vector<at::Tensor> products;
  for (const at::Tensor& matrix : weight.unbind()) products.push_back(at::linear(parts[products.size()], matrix));
  // Without any expert, the result must still lead backward to the input and to the weights.
  if (products.empty()) products.push_back(at::linear(input.narrow(0, 0, 0), weight.sum(0)));
  return at::constant_pad_nd(at::cat(products), {0, 0, 0, rest});
}

at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual) {
  const at::Tensor sum = (widen(rows_at(rows, places)) * weights.masked_fill(places < 0, 0).unsqueeze(2)).sum(1);
  return residual.defined() ? (sum + residual).to(at::result_type(rows, residual)) : sum.to(rows.scalar_type());
}

}  // namespace braid::ops::detail::plain
