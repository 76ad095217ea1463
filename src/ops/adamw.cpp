// The optimiser's operators, `adamw` and `sum_of_squares`. Neither has a gradient.

#include <braid/error.h>
#include <braid/ops/adamw.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

void adamw_op(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
              double lr, double beta1, double beta2, double eps, double weight_decay, int64_t count,
              double grad_scale) {
  if (count < 1) throw UsageError("adamw counts steps from 1, but got step {}", count);
  expect_shape("adamw's gradient", grad, param.sizes());
  expect_shape("adamw's first moment", exp_avg, param.sizes());
  expect_shape("adamw's second moment", exp_avg_sq, param.sizes());
  const at::NoGradGuard no_grad;
  const AdamWStep step{lr, beta1, beta2, eps, weight_decay, count, grad_scale};
  const bool in_place = param.scalar_type() == at::kFloat && param.is_contiguous() && exp_avg.is_contiguous() &&
                        exp_avg_sq.is_contiguous();
  const Kernels* kernels = kernels_for({param, exp_avg, exp_avg_sq});
  if (!in_place || kernels == nullptr || kernels != kernels_for(grad))
    return plain::adamw(param, grad, exp_avg, exp_avg_sq, step);
  kernels->adamw(param, grad, exp_avg, exp_avg_sq, step);
  // No fused kernel does so, LibTorch's included. Autograd and FSDP see from the version that a weight has changed.
  for (const at::Tensor& written : {param, exp_avg, exp_avg_sq}) braid::detail::bump_version(written);
}

at::Tensor sum_of_squares_op(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  const Kernels* kernels = kernels_for(tensor);
  return kernels != nullptr ? kernels->sum_of_squares(tensor) : widen(tensor).square().sum(at::kDouble);
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def(
      "adamw(Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float lr, float beta1, "
      "float beta2, float eps, float weight_decay, int step, float grad_scale) -> ()",
      adamw_op);
  library.def("sum_of_squares(Tensor tensor) -> Tensor", sum_of_squares_op);
}

}  // namespace
}  // namespace detail

void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step) {
  detail::dispatch<detail::adamw_op>("braid::adamw", param, grad, exp_avg, exp_avg_sq, step.lr, step.beta1, step.beta2,
                                     step.eps, step.weight_decay, step.step, step.grad_scale);
}

at::Tensor sum_of_squares(const at::Tensor& tensor) {
  return detail::dispatch<detail::sum_of_squares_op>("braid::sum_of_squares", tensor);
}

}  // namespace braid::ops
