// `cross_entropy` and `softmax_terms`.

#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

at::Tensor checked_targets(const at::Tensor& logits, const at::Tensor& targets) {
  expect_layout("the logits", logits, logits.dim() >= 1, "[..., classes]");
  expect_shape("the targets", targets, logits.sizes().slice(0, logits.dim() - 1));
  return checked_indices("target", targets, logits.size(-1), kIgnoreIndex);
}

/// The logits' gradient, for a node that has saved the logits, the flat targets and the softmax's statistics.
Gradients logits_backward(const Kernels& kernels, Backward& node, const at::Tensor& factors) {
  const auto logits = node.saved(0);
  return {kernels
              .softmax_backward(as_matrix(logits), node.saved(1), node.saved(2), factors, /*cap=*/0,
                                /*may_overwrite=*/false)
              .reshape(logits.sizes())};
}

at::Tensor cross_entropy_op(const at::Tensor& logits, const at::Tensor& targets) {
  const auto indices = checked_targets(logits, targets).flatten();
  const Kernels* kernels = kernels_for(logits);
  if (kernels == nullptr || indices.device() != logits.device()) return plain::cross_entropy(logits, indices);
  Recording recording("CrossEntropyBackward", logits);
  const auto statistics = kernels->softmax_statistics(as_matrix(logits), indices);
  return recording.finish(kernels->sum_losses(statistics, indices), {logits, indices, statistics},
                          [kernels](Backward& node, const at::Tensor& grad) {
                            return logits_backward(*kernels, node, loss_factors(node.saved(1)) * grad);
                          });
}

at::Tensor softmax_terms_op(const at::Tensor& logits, const at::Tensor& targets) {
  const auto indices = checked_targets(logits, targets);
  const Kernels* kernels = kernels_for(logits);
  if (kernels == nullptr || indices.device() != logits.device()) return plain::softmax_terms(logits, indices);
  Recording recording("SoftmaxTermsBackward", logits);
  const auto statistics = kernels->softmax_statistics(as_matrix(logits), indices.flatten());
  const auto columns = statistics.t().contiguous().unbind();
  const auto terms = at::stack({columns[0] + columns[1].log(), columns[2]}, 1).view(with_width(logits, 2));
  return recording.finish(
      terms, {logits, indices.flatten(), statistics},
      [kernels](Backward& node, const at::Tensor& grad) { return logits_backward(*kernels, node, as_matrix(grad)); });
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("cross_entropy(Tensor logits, Tensor targets) -> Tensor", cross_entropy_op);
  library.def("softmax_terms(Tensor logits, Tensor targets) -> Tensor", softmax_terms_op);
}

}  // namespace

at::Tensor loss_factors(const at::Tensor& targets) {
  const auto counted = targets.ne(kIgnoreIndex).to(at::kFloat);
  return at::stack({counted, -counted}, 1);
}

}  // namespace detail

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  return detail::dispatch<detail::cross_entropy_op>("braid::cross_entropy", logits, targets);
}

at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets) {
  return detail::dispatch<detail::softmax_terms_op>("braid::softmax_terms", logits, targets);
}

}  // namespace braid::ops
