#include <braid/error.h>
#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

at::Tensor embedding_op(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row) {
  expect_layout("embedding's weight", weight, weight.dim() == 2, "[vocabulary, dim]");
  const auto indices = checked_indices("token", tokens, weight.size(0));
  if (padding_row && (*padding_row < 0 || *padding_row >= weight.size(0)))
    throw UsageError("embedding's padding row must be from 0 to {}, but is {}", weight.size(0) - 1, *padding_row);
  const Kernels* kernels = kernels_for(weight);
  if (kernels == nullptr || indices.device() != weight.device() || indices.numel() == 0)
    return at::embedding(weight, indices, padding_row.value_or(-1));

  Recording recording("EmbeddingBackward", weight);
  const auto table = weight.sizes().vec();
  return recording.finish(at::embedding(weight, indices), {indices}, [=](Backward& node, const at::Tensor& grad) {
    const auto add = [&](at::Tensor total, at::ScalarType dtype) {
      if (!total.defined() && dtype != grad.scalar_type()) total = grad.new_zeros(table, dtype);
      return kernels->embedding_backward(total, as_matrix(grad), node.saved(0).flatten(), table[0], padding_row);
    };
    return Gradients{node.weight_gradient(0, table, grad.scalar_type(), add)};
  });
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("embedding(Tensor tokens, Tensor weight, int? padding_row) -> Tensor", embedding_op);
}

}  // namespace
}  // namespace detail

at::Tensor embedding(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row) {
  return detail::dispatch<detail::embedding_op>("braid::embedding", tokens, weight, padding_row);
}

}  // namespace braid::ops
