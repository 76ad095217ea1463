// `sort_by_expert`, `grouped_linear` and `combine_experts`.

#include <braid/error.h>
#include <braid/ops/experts.h>

#include "ops/dispatch.h"
#include "ops/plain_experts.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

std::tuple<at::Tensor, at::Tensor, at::Tensor> sort_by_expert_op(const at::Tensor& input, const at::Tensor& choices,
                                                                 int64_t experts) {
  const RowOrder order = plain::order_by_expert(choices, experts);
  return {plain::rows_at(input, order.tokens), order.counts, order.places};
}

at::Tensor grouped_linear_op(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  return plain::grouped_linear(input, weights, counts);
}

at::Tensor combine_experts_op(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                              const OptionalTensor& residual) {
  return plain::combine_experts(rows, places, weights, residual.value_or(at::Tensor()));
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("sort_by_expert(Tensor input, Tensor choices, int experts) -> (Tensor, Tensor, Tensor)",
              sort_by_expert_op);
  library.def("grouped_linear(Tensor input, Tensor[] weights, Tensor counts) -> Tensor", grouped_linear_op);
  library.def("combine_experts(Tensor rows, Tensor places, Tensor weights, Tensor? residual) -> Tensor",
              combine_experts_op);
}

}  // namespace
}  // namespace detail

SortedTokens sort_by_expert(const at::Tensor& input, const at::Tensor& choices, int64_t experts) {
  auto [rows, counts, places] =
      detail::dispatch<detail::sort_by_expert_op>("braid::sort_by_expert", input, choices, experts);
  return {std::move(rows), std::move(counts), std::move(places)};
}

at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  return detail::dispatch<detail::grouped_linear_op>("braid::grouped_linear", input, weights, counts);
}

at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual) {
  return detail::dispatch<detail::combine_experts_op>("braid::combine_experts", rows, places, weights,
                                                      detail::if_defined(residual));
}

}  // namespace braid::ops
