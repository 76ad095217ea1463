#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace braid::ops {

/// The hyperparameters of one call of `adamw`, named as in `torch.optim.AdamW`.
struct AdamWStep {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0;
  int64_t step = 1;       ///< The number of this step. The first step is 1.
  double grad_scale = 1;  ///< A factor of the gradient, so that clipping needs no pass over memory of its own.
};

/// Takes one step of `torch.optim.AdamW`, in one pass over memory. The step updates `param` and both moments in place,
/// and does not change `grad`. All four tensors have the same shape, and the moments have the parameter's dtype.
void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step);

/// The arguments of one call of `adamw`.
struct AdamWUpdate {
  at::Tensor param;
  at::Tensor grad;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  AdamWStep step;
};

/// `adamw` for each of `updates`, whose tensors must not overlap. On a GPU, one launch takes hundreds of them.
void adamw(std::span<const AdamWUpdate> updates);

/// Returns the sum of the squared elements, as a float64 scalar on the tensor's device. The result has no gradient.
at::Tensor sum_of_squares(const at::Tensor& tensor);

/// The sum over all of `tensors`, on `device`. On a GPU, one launch takes hundreds of them.
at::Tensor sum_of_squares(at::TensorList tensors, at::Device device);

}  // namespace braid::ops
