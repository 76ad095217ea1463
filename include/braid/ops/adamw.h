#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace braid::ops {

struct AdamWStep {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0;
  int64_t step = 1;       ///< Counted from 1.
  double grad_scale = 1;  ///< Multiplies the gradient as it is read, so that clipping needs no pass of its own.
};

/// One step of torch's AdamW, in one pass over memory. Updates `param` and both moments in place and leaves `grad` as
/// it is. All four have one shape; the moments have the parameter's dtype.
void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step);

/// The sum of the squared elements, as a float64 scalar on the tensor's device, without a gradient.
at::Tensor sum_of_squares(const at::Tensor& tensor);

}  // namespace braid::ops
