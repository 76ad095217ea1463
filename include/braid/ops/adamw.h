#pragma once

/// \file
/// The kernels of an optimiser's step: AdamW's update, and the sum of squares for clipping.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace braid::ops {

/// The hyperparameters of one call of `adamw`, named as in `torch.optim.AdamW`.
struct AdamWStep {
  double lr = 1e-3;         ///< The learning rate.
  double beta1 = 0.9;       ///< The decay of `exp_avg`.
  double beta2 = 0.95;      ///< The decay of `exp_avg_sq`.
  double eps = 1e-8;        ///< The term that is added to the denominator of the update.
  double weight_decay = 0;  ///< The step first multiplies the parameter by `1 - lr * weight_decay`.
  int64_t step = 1;         ///< The number of this step. The first step is 1.
  double grad_scale = 1;    ///< A factor of the gradient, so that clipping needs no pass over memory of its own.
};

/// Takes one step of `torch.optim.AdamW`, in one pass over memory. The step updates `param` and both moments in place,
/// and does not change `grad`. All four tensors have the same shape, and the moments have the parameter's dtype.
void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step);

/// The arguments of one call of `adamw`.
struct AdamWUpdate {
  at::Tensor param;       ///< The parameter, which is updated in place.
  at::Tensor grad;        ///< The parameter's gradient, which is only read.
  at::Tensor exp_avg;     ///< The running mean of the gradient, which is updated in place.
  at::Tensor exp_avg_sq;  ///< The running mean of the squared gradient, which is updated in place.
  AdamWStep step;         ///< The hyperparameters for this parameter.
};

/// `adamw` for each of `updates`, whose tensors must not overlap. On a GPU, one launch takes hundreds of them.
void adamw(std::span<const AdamWUpdate> updates);

/// Returns the sum of the squared elements, as a float64 scalar on the tensor's device. The result has no gradient.
at::Tensor sum_of_squares(const at::Tensor& tensor);

/// The sum over all of `tensors`, on `device`. On a GPU, one launch takes hundreds of them.
at::Tensor sum_of_squares(at::TensorList tensors, at::Device device);

}  // namespace braid::ops
