#pragma once

// Convolutions with 3x3 filters on the CPU, by the algorithm of kernels/cpu/winograd.h. Every tensor is float32 and not
// empty, and may have any strides. The images that these functions return are channels-last.

#include <ATen/core/Tensor.h>

namespace braid::ops::detail {

/// `images.contiguous(format)`, for the formats Contiguous and ChannelsLast, but several times as fast.
at::Tensor in_format(const at::Tensor& images, at::MemoryFormat format);

/// `conv2d`, with a `padding` of 0, 1 or 2 on every side. `bias` may be undefined.
at::Tensor winograd_convolution(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                                int64_t padding);

/// The gradients of that convolution's input and weight, from the gradient of its output.
at::Tensor winograd_input_gradient(const at::Tensor& gradient, const at::Tensor& weight, int64_t padding);
at::Tensor winograd_weight_gradient(const at::Tensor& gradient, const at::Tensor& input, int64_t padding);

}  // namespace braid::ops::detail
