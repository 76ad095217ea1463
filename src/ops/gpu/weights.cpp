// What a GPU does to whole weights: summing their gradients in float32, their norm, and AdamW.

#include "gpu/launch.h"
#include "ops/dispatch.h"
#include "ops/gpu/kernels.h"

#include <ATen/ATen.h>

namespace braid::ops::detail {
namespace {

void adamw_through_host(std::span<const AdamWUpdate> updates) {
  for (const auto& [param, grad, exp_avg, exp_avg_sq, step] : updates) {
    const AdamWUpdate on_host{param.cpu(), grad.cpu(), exp_avg.cpu(), exp_avg_sq.cpu(), step};
    kernels_for({on_host.param})->adamw({&on_host, 1});
    param.copy_(on_host.param);
    exp_avg.copy_(on_host.exp_avg);
    exp_avg_sq.copy_(on_host.exp_avg_sq);
  }
}

}  // namespace

void GpuKernels::multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                          const at::Tensor& addend) const {
  if (output.scalar_type() == left.scalar_type() || !gpu_checks().wide_products.passes(output.device()))
    return Kernels::multiply(output, left, right, addend);
  // cuBLAS adds its float32 accumulator to the output, so the product is never rounded to the factors' dtype.
  addend.defined() ? at::addmm_out(output, addend, left, right, output.scalar_type())
                   : at::mm_out(output, left, right, output.scalar_type());
}

at::Tensor GpuKernels::embedding_backward(at::Tensor total, const at::Tensor& grad, const at::Tensor& tokens,
                                          int64_t vocabulary, std::optional<int64_t> padding_row) const {
  if (!total.defined() || total.scalar_type() != at::kFloat)
    return Kernels::embedding_backward(total, grad, tokens, vocabulary, padding_row);
  // This touches only the tokens' rows, where LibTorch's own backward writes a whole table.
  const at::Tensor rows = padding_row ? grad.masked_fill(tokens.eq(*padding_row).unsqueeze(1), 0) : grad;
  return total.index_add_(0, tokens, widen(rows));
}

void GpuKernels::adamw(std::span<const AdamWUpdate> updates) const {
  if (!gpu_checks().adamw.passes(updates.front().param.device())) {
    // LibTorch's kernel rounds otherwise than the host's, so a reproducible run would depend on whether it is
    // offloaded.
    return at::globalContext().deterministicAlgorithms() ? adamw_through_host(updates) : Kernels::adamw(updates);
  }
  gpu::launch_in_lists<cuda::AdamW>(updates, [](gpu::Launch& launch, cuda::AdamW& kernel, const AdamWUpdate& update) {
    const int64_t size = update.param.numel();
    kernel.add({launch.updates<float>(update.param), launch.reads<float>(widen(update.grad).contiguous()),
                launch.updates<float>(update.exp_avg), launch.updates<float>(update.exp_avg_sq), size,
                adamw_factors(update.step)},
               cuda::runs_in(size));
  });
}

at::Tensor GpuKernels::sum_of_squares(at::TensorList tensors) const {
  const auto is_dense_float = [](const at::Tensor& one) { return one.dtype() == at::kFloat && one.is_contiguous(); };
  if (!std::ranges::all_of(tensors, is_dense_float) || !gpu_checks().adamw.passes(tensors.front().device()))
    return Kernels::sum_of_squares(tensors);
  int64_t runs = 0;
  for (const at::Tensor& tensor : tensors) runs += cuda::runs_in(tensor.numel());
  const at::Tensor sums = tensors.front().new_empty({runs}, at::kDouble);
  int64_t first_run = 0;
  gpu::launch_in_lists<cuda::SumOfSquares>(
      tensors, [&](gpu::Launch& launch, cuda::SumOfSquares& kernel, const at::Tensor& tensor) {
        if (kernel.count == 0) kernel.sums = launch.writes<double>(sums) + first_run;
        kernel.add({launch.reads<float>(tensor), tensor.numel()}, cuda::runs_in(tensor.numel()));
        first_run += cuda::runs_in(tensor.numel());
      });
  return sums.sum();
}

}  // namespace braid::ops::detail
