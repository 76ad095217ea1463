// LibTorch's convolution has one composite kernel for all devices, so braid can register one for the CPU beside it.
// That kernel lies below autograd: LibTorch's own formulas call it, those of second derivatives too.

#include <braid/ops/allocator.h>
#include <braid/ops/convolution.h>
#include <braid/ops/ops.h>

#include "ops/cpu_convolution.h"
#include "ops/dispatch.h"

#include <ATen/ATen.h>
#include <ATen/ops/_convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>

namespace braid::ops {
namespace {

std::atomic<bool> fast_convolutions = false;

struct Geometry {
  at::IntArrayRef stride, padding, dilation;
  bool transposed;
  int64_t groups;
};

bool is_dense_float(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.scalar_type() == at::kFloat &&
         !tensor._is_zerotensor();
}

/// Whether Winograd's algorithm applies, and is faster. A call with wrong arguments is left to LibTorch to refuse.
bool suits_winograd(const at::Tensor& input, const at::Tensor& weight, const Geometry& geometry) {
  const auto is_all = [](at::IntArrayRef sides, int64_t value) {
    return (sides.size() == 1 || sides.size() == 2) && sides.front() == value && sides.back() == value;
  };
  const bool is_unpadded = is_all(geometry.padding, 0);
  if (!fast_convolutions || PlainScope::active() || geometry.transposed || geometry.groups != 1 ||
      !is_all(geometry.stride, 1) || !is_all(geometry.dilation, 1) || !(is_unpadded || is_all(geometry.padding, 1)) ||
      !is_dense_float(input) || !is_dense_float(weight) || input.dim() != 4 || weight.dim() != 4 ||
      !weight.sizes().slice(1).equals({input.size(1), 3, 3})) {
    return false;
  }
  // The transforms of the images are repaid only by many channels, and that of the filters only by many pixels.
  constexpr int64_t kFewestChannels = 32;
  constexpr int64_t kFewestPixels = 256;
  constexpr int64_t kShortestImageSide = 4;
  const int64_t height = input.size(2) - (is_unpadded ? 2 : 0);
  const int64_t width = input.size(3) - (is_unpadded ? 2 : 0);
  return std::min(weight.size(0), weight.size(1)) >= kFewestChannels && std::min(height, width) >= kShortestImageSide &&
         input.size(0) * height * width >= kFewestPixels;
}

/// The memory format of LibTorch's results.
at::MemoryFormat format_for(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::ChannelsLast ? format : weight.suggest_memory_format();
}

at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight, const detail::OptionalTensor& optional_bias,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                       at::IntArrayRef output_padding, int64_t groups, bool benchmark, bool deterministic,
                       bool cudnn_enabled, bool allow_tf32) {
  const at::Tensor bias = optional_bias.value_or(at::Tensor());
  if (suits_winograd(input, weight, {stride, padding, dilation, transposed, groups}) &&
      (!bias.defined() || (is_dense_float(bias) && bias.sizes().equals({weight.size(0)})))) {
    return detail::in_format(detail::winograd_convolution(input, weight, bias, padding[0]), format_for(input, weight));
  }
  return at::compositeexplicitautograd::_convolution(input, weight, optional_bias, stride, padding, dilation,
                                                     transposed, output_padding, groups, benchmark, deterministic,
                                                     cudnn_enabled, allow_tf32);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolution_backward(
    const at::Tensor& any_gradient, const at::Tensor& input, const at::Tensor& weight,
    at::OptionalIntArrayRef bias_sizes, at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
    bool transposed, at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const auto is_of_output = [&](const at::Tensor& tensor) {
    const int64_t growth = 2 * padding[0] - 2;
    return is_dense_float(tensor) &&
           tensor.sizes().equals({input.size(0), weight.size(0), input.size(2) + growth, input.size(3) + growth});
  };
  if (!suits_winograd(input, weight, {stride, padding, dilation, transposed, groups}) || !is_of_output(any_gradient)) {
    return at::compositeexplicitautograd::convolution_backward(any_gradient, input, weight, bias_sizes, stride, padding,
                                                               dilation, transposed, output_padding, groups, wanted);
  }
  const at::Tensor gradient = detail::in_format(any_gradient, at::MemoryFormat::ChannelsLast);
  const at::MemoryFormat format = format_for(input, weight);
  return {wanted[0] ? detail::in_format(detail::winograd_input_gradient(gradient, weight, padding[0]), format)
                    : at::Tensor(),
          wanted[1] ? detail::winograd_weight_gradient(gradient, input, padding[0]).contiguous(format) : at::Tensor(),
          wanted[2] ? gradient.sum({0, 2, 3}) : at::Tensor()};
}

torch::Library register_convolutions() {
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library.impl("_convolution", convolution).impl("convolution_backward", convolution_backward);
  return library;
}

}  // namespace

void use_fast_convolutions(bool enabled) {
  static const torch::Library at_first_use = register_convolutions();
  fast_convolutions = enabled;
  // Without it, a sixth of a small ResNet's step goes to page faults in memory that malloc has just given back.
  if (enabled) use_caching_allocator();
}

}  // namespace braid::ops
