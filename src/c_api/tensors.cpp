#include "c_api/handles.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace braid::c_api {
namespace {

at::Tensor tensor_over(void* data, at::ScalarType type, at::IntArrayRef shape) {
  uint64_t elements = 0;
  const bool is_negative = std::ranges::any_of(shape, [](int64_t length) { return length < 0; });
  if (is_negative || c10::safe_multiplies_u64(shape, &elements) || elements > INT64_MAX / c10::elementSize(type)) {
    throw UsageError("shape is [{}], but must have lengths of 0 or more that fit in memory", fmt::join(shape, ", "));
  }
  if (elements == 0) return at::empty(shape, type);
  if (data == nullptr) throw UsageError("data is NULL, but the shape has {} elements", elements);
  if (reinterpret_cast<uintptr_t>(data) % c10::elementSize(type) != 0) {
    throw UsageError("data is not aligned to the {} bytes of an element", c10::elementSize(type));
  }
  return at::from_blob(data, shape, type);
}

}  // namespace

extern "C" {

braid_status braid_tensor_from_memory(void* data, int dtype, const int64_t* shape, int dims, braid_tensor** tensor) {
  return guarded(__func__, [&] {
    constexpr std::array kTypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong, at::kByte};
    constexpr int kMostDims = 64;
    braid_tensor*& place = cleared(tensor, "tensor");
    const at::ScalarType type = from_enum(kTypes, dtype, "dtype", "braid_dtype");
    if (dims < 0 || dims > kMostDims) throw UsageError("dims is {}, but must be from 0 to {}", dims, kMostDims);
    const at::IntArrayRef lengths = dims == 0 ? at::IntArrayRef() : at::IntArrayRef(&required(shape, "shape"), dims);
    hand_out(place, std::make_shared<at::Tensor>(tensor_over(data, type, lengths)));
  });
}

braid_status braid_tensor_data(const braid_tensor* tensor, void** data, int64_t* elements) {
  return guarded(__func__, [&] {
    void*& place = cleared(data, "data");
    const at::Tensor found = tensor_of(tensor, "tensor");
    if (!found.is_cpu() || found.layout() != at::kStrided || !found.is_contiguous()) {
      throw UsageError("tensor must be dense, contiguous and on the CPU");
    }
    place = found.data_ptr();
    if (elements != nullptr) *elements = found.numel();
  });
}

braid_status braid_tensor_free(braid_tensor* tensor) {
  return guarded(__func__, [&] { free_handle(tensor, "tensor"); });
}

}  // extern "C"

}  // namespace braid::c_api
