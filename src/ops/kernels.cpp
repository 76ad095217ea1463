#include "ops/kernels.h"

#include "kernels/cpu/processor.h"
#include "ops/cpu_kernels.h"
#include "ops/gpu/kernels.h"

#include <ATen/Context.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <algorithm>
#include <mutex>

namespace braid::ops {
namespace {

/// Whether the tensor has elements, and they are all that there is to it: no lazy negation, batching or tangent.
bool is_plain_memory(const at::Tensor& tensor) {
  return !tensor.is_meta() && tensor.layout() == at::kStrided && tensor.numel() > 0 && !tensor.is_neg() &&
         !at::isTensorSubclassLike(tensor) && !tensor._fw_grad(/*level=*/0).defined();
}

void choose_instructions() {
  static std::once_flag at_first_use;
  std::call_once(at_first_use, cpu::limit_instructions);
}

}  // namespace

void set_reproducible(bool enabled, at::DeviceType device) {
  if (device == at::kCPU) return detail::avoid_blas(enabled);
  // With workspaces of this form, cuBLAS gives the same bits whichever other streams are busy.
  if (enabled) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  at::globalContext().setDeterministicAlgorithms(enabled, /*warn_only=*/false);
  // Otherwise that mode fills every new tensor with NaN, at the cost of a pass over it.
  at::globalContext().setDeterministicFillUninitializedMemory(!enabled);
}

std::string_view simd_target() {
  choose_instructions();
  return cpu::target_name();
}

const detail::Kernels* detail::kernels_for(at::TensorList tensors) {
  static const CpuKernels for_cpu;
  static const GpuKernels for_gpus;
  const at::Tensor& first = tensors.front();
  const auto dtype = first.scalar_type();
  const bool alike = std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return !tensor.defined() ||
           (tensor.scalar_type() == dtype && tensor.device() == first.device() && is_plain_memory(tensor));
  });
  if (!alike || PlainScope::active()) return nullptr;
  const bool common = dtype == at::kFloat || dtype == at::kBFloat16;
  if (!first.is_cpu()) return common || dtype == at::kHalf ? &for_gpus : nullptr;
  choose_instructions();
  return common ? &for_cpu : nullptr;
}

}  // namespace braid::ops
