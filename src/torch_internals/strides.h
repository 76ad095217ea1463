#pragma once

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <vector>

namespace braid::detail {

/// The tensor with `strides`, or with the dense strides of their order. A transfer between ranks loses the strides by
/// which a forward has chosen its operators.
inline at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  if (tensor.strides() == strides) return tensor;
  const std::vector<int64_t> dense = at::infer_dense_strides(tensor.sizes(), strides);
  if (tensor.strides() == at::IntArrayRef(dense)) return tensor;
  return at::empty_strided(tensor.sizes(), dense, tensor.options()).copy_(tensor);
}

}  // namespace braid::detail
