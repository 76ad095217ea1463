#include "gpu/copy.h"

#include "gpu/launch.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>

namespace braid::gpu {
namespace {

using ops::cuda::CopyEntry;

bool suits_kernel(const at::Tensor& to, const at::Tensor& from) {
  const auto has_rows = [](const at::Tensor& tensor) { return tensor.dim() == 2 && tensor.stride(1) == 1; };
  return !to.is_cpu() && to.device() == from.device() && to.sizes() == from.sizes() && to.numel() > 0 &&
         (to.dtype() == from.dtype() || (is_kernel_dtype(to.scalar_type()) && is_kernel_dtype(from.scalar_type()))) &&
         ((to.is_contiguous() && from.is_contiguous()) || (has_rows(to) && has_rows(from))) && !from.is_neg() &&
         !from.is_conj();
}

void add_copy(Launch& launch, ops::cuda::Copy& kernel, const at::Tensor& to, const at::Tensor& from) {
  using enum CopyEntry::Kind;
  const CopyEntry::Kind kind = to.dtype() == from.dtype() ? Bytes : to.dtype() == at::kFloat ? ToFloat : ToBfloat16;
  const int64_t unit = kind == Bytes ? to.element_size() : 1;
  const int64_t rows = to.is_contiguous() && from.is_contiguous() ? 1 : to.size(0);
  const int64_t width = to.numel() / rows * unit;
  const auto stride = [&](const at::Tensor& tensor) { return rows == 1 ? 0 : tensor.stride(0) * unit; };
  const int64_t runs = ops::cuda::runs_in(width);
  kernel.add({kind, width, runs, launch.reads(from), stride(from), launch.writes(to), stride(to)}, rows * runs);
}

void try_copy(at::Device device) {
  constexpr int64_t kWidth = ops::cuda::kRun + 24;
  const at::Tensor values = trial_values({3, kWidth}, 0) / 3;
  std::vector<at::Tensor> to;
  std::vector<at::Tensor> from;
  for (const auto& [to_dtype, from_dtype] :
       {std::pair(at::kBFloat16, at::kFloat), {at::kFloat, at::kBFloat16}, {at::kBFloat16, at::kBFloat16}}) {
    // With and without an alignment.
    for (const int64_t first : {8, 1}) {
      from.push_back(values.to(from_dtype).to(device).narrow(1, first, kWidth - 11));
      to.push_back(at::zeros({3, kWidth}, at::dtype(to_dtype).device(device)).narrow(1, 0, kWidth - 11));
    }
  }
  copy_all(to, from);
  for (size_t i = 0; i < to.size(); ++i) expect_close("a copy", to[i], from[i].cpu().to(to[i].dtype()), 0);
}

}  // namespace

Check& copy_check() {
  static Check check("braid's kernel for casting and packing", Check::Author::Braid, try_copy);
  return check;
}

void copy_all(at::TensorList to, at::TensorList from) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  std::vector<size_t> listed;
  for (size_t i = 0; i < to.size(); ++i) {
    if (to[i].is_same(from[i])) continue;
    if (suits_kernel(to[i], from[i]) && copy_check().passes(to[i].device())) {
      listed.push_back(i);
    } else {
      to[i].copy_(from[i]);
    }
  }
  launch_in_lists<ops::cuda::Copy>(
      listed, [&](Launch& launch, ops::cuda::Copy& kernel, size_t i) { add_copy(launch, kernel, to[i], from[i]); });
}

}  // namespace braid::gpu
