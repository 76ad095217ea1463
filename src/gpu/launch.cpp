#include "gpu/launch.h"

#include <algorithm>

namespace braid::gpu {
namespace {

int64_t pack_of(const at::Tensor& tensor) { return ops::cuda::kPackBytes / tensor.element_size(); }

}  // namespace

bool has_packed_rows(const at::Tensor& tensor) {
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) % pack_of(tensor) != 0) return false;
  }
  return tensor.stride(-1) == 1 && tensor.size(-1) % pack_of(tensor) == 0 &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % ops::cuda::kPackBytes == 0;
}

ops::cuda::Format format_of(at::TensorList tensors, at::IntArrayRef lengths) {
  const at::Tensor& first = tensors.front();
  const auto is_packed = [](const at::Tensor& tensor) { return !tensor.defined() || has_packed_rows(tensor); };
  const auto is_whole_packs = [&](int64_t length) { return length % pack_of(first) == 0; };
  return {.is_bfloat16 = first.scalar_type() == at::kBFloat16,
          .is_packed = std::ranges::all_of(tensors, is_packed) && std::ranges::all_of(lengths, is_whole_packs)};
}

void* Launch::add(Operand operand) {
  if (!operand.tensor.defined()) return nullptr;
  const at::Tensor& tensor = operands_.emplace_back(std::move(operand)).tensor;
  return operands_.back().is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
}

}  // namespace braid::gpu
