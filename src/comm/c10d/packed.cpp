#include "comm/c10d/packed.h"

#include "gpu/copy.h"

#include <ATen/ops/empty.h>

namespace braid::detail {

Packed::Packed(const Tensors& tensors, int64_t rows, at::ScalarType type) {
  std::vector<int64_t> widths;
  int64_t columns = 0;
  for (const auto& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    blocks_.push_back(tensor.as_strided({rows, tensor.numel() / rows}, {tensor.numel() / rows, 1}));
    if (type == at::kByte) blocks_.back() = blocks_.back().view(at::kByte);
    columns += widths.emplace_back(blocks_.back().size(1));
  }
  if (blocks_.size() == 1 && blocks_[0].scalar_type() == type) {
    matrix_ = std::exchange(blocks_, {})[0];
    return;
  }
  matrix_ = at::empty({rows, columns}, at::dtype(type).device(tensors.empty() ? at::kCPU : tensors[0].device()));
  if (!blocks_.empty()) places_ = matrix_.split_with_sizes(widths, 1);
}

at::Tensor Packed::pack() const {
  gpu::copy_all(places_, blocks_);
  return flat();
}

void Packed::unpack() const { gpu::copy_all(blocks_, places_); }

Tensors output_parts(const Request& request, int rank) {
  const int ranks = static_cast<int>(request.row_offsets.size()) - 1;
  Tensors parts;
  for (const at::Tensor& whole : request.outputs) {
    parts.push_back(whole.view(-1).slice(0, request.part_start(whole.numel(), rank, ranks),
                                         request.part_start(whole.numel(), rank + 1, ranks)));
  }
  return parts;
}

std::map<at::ScalarType, Tensors> by_reduction_type(const Tensors& tensors) {
  std::map<at::ScalarType, Tensors> lists;
  for (const auto& tensor : tensors) {
    const auto type = tensor.scalar_type();
    if (tensor.numel() > 0) lists[c10::isReducedFloatingType(type) ? at::kFloat : type].push_back(tensor);
  }
  return lists;
}

}  // namespace braid::detail
