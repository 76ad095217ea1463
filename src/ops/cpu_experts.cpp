// The CPU's kernels that take tokens to their experts and back. The grouped products are in cpu_product.cpp.

#include "ops/cpu_rows.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace braid::ops::detail {

RowOrder CpuKernels::order_by_expert(const at::Tensor& choices, int64_t experts) const {
  const std::span chosen(choices.const_data_ptr<int64_t>(), choices.numel());
  RowOrder order{choices.new_zeros({experts}), choices.new_empty(choices.sizes()),
                 choices.new_full({choices.numel()}, -1)};
  auto* const counts = order.counts.mutable_data_ptr<int64_t>();
  auto* const places = order.places.mutable_data_ptr<int64_t>();
  auto* const tokens = order.tokens.mutable_data_ptr<int64_t>();
  for (const int64_t expert : chosen) {
    if (expert >= 0) ++counts[expert];
  }
  std::vector<int64_t> next(experts);
  std::exclusive_scan(counts, counts + experts, next.begin(), int64_t{0});
  const int64_t active = choices.size(1);
  for (int64_t i = 0; i < std::ssize(chosen); ++i) {
    places[i] = chosen[i] < 0 ? -1 : next[chosen[i]]++;
    if (places[i] >= 0) tokens[places[i]] = i / active;
  }
  return order;
}

at::Tensor CpuKernels::sum_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                                   const at::Tensor& residual) const {
  const Rows terms(rows);
  const Rows factors = weights.defined() ? Rows(weights) : Rows();
  const Rows addends = residual.defined() ? Rows(residual) : Rows();
  const Rows sums(rows.new_empty({places.size(0), terms.width()}));
  const auto place = places.accessor<const int64_t, 2>();
  sums.for_each([&](int64_t token) {
    WideRow sum = sums.write(token);
    std::fill_n(static_cast<float*>(sum), sums.width(), 0.0F);
    for (int64_t i = 0; i < place.size(1); ++i) {
      if (place[token][i] < 0) continue;
      cpu::add_scaled(terms.read(place[token][i]), weights.defined() ? factors[token][i] : 1, sum, sums.width());
    }
    if (residual.defined()) cpu::add_scaled(addends.read(token), 1, sum, sums.width());
  });
  return sums.tensor();
}

at::Tensor CpuKernels::dot_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& others) const {
  const Rows firsts(rows);
  const Rows seconds(others);
  const Rows dots(rows.new_empty(places.sizes(), at::kFloat));
  const auto place = places.accessor<const int64_t, 2>();
  seconds.for_each([&](int64_t token) {
    WideRow second = seconds.read(token);
    for (int64_t i = 0; i < place.size(1); ++i) {
      const int64_t row = place[token][i];
      dots[token][i] = row < 0 ? 0 : static_cast<float>(cpu::dot(firsts.read(row), second, firsts.width()));
    }
  });
  return dots.tensor();
}

}  // namespace braid::ops::detail
