#pragma once

// Turns tensors into the arguments of a kernel of src/kernels/cuda.

#include "gpu/driver.h"

namespace braid::gpu {

/// Whether braid's kernels take tensors of this dtype.
inline bool is_kernel_dtype(at::ScalarType dtype) { return dtype == at::kFloat || dtype == at::kBFloat16; }

/// Whether each row of the tensor, along its last dimension, is contiguous and made of whole, aligned packs.
bool has_packed_rows(const at::Tensor& tensor);

/// The format for `tensors`, of which all but the first may be undefined. The first gives the dtype. `lengths` are the
/// further lengths that a pack must divide, such as the half of a row.
ops::cuda::Format format_of(at::TensorList tensors, at::IntArrayRef lengths = {});

/// The strides of the first two dimensions.
inline ops::cuda::RowStrides row_strides(const at::Tensor& tensor) {
  return {static_cast<uint32_t>(tensor.size(1)), tensor.stride(1), tensor.stride(0)};
}

/// One launch. It keeps each tensor whose address it has given out, and gives null for an undefined one.
class Launch {
 public:
  template <typename T = void>
  const T* reads(const at::Tensor& tensor) {
    return static_cast<const T*>(add({tensor, /*is_read=*/true, /*is_written=*/false}));
  }
  template <typename T = void>
  T* writes(const at::Tensor& tensor) {
    return static_cast<T*>(add({tensor, /*is_read=*/false, /*is_written=*/true}));
  }
  template <typename T = void>
  T* updates(const at::Tensor& tensor) {
    return static_cast<T*>(add({tensor, /*is_read=*/true, /*is_written=*/true}));
  }

  /// Enqueues the kernel, and lets go of the tensors. Autograd sees none of the writes.
  template <typename Kernel>
  void run(const Kernel& kernel) {
    enqueue(&kernel, std::exchange(operands_, {}));
  }

 private:
  void* add(Operand operand);

  std::vector<Operand> operands_;
};

/// Launches a kernel that takes a list, as often as `items` fill it. `add(launch, kernel, item)` adds one entry.
template <typename Kernel, typename Items, typename Add>
void launch_in_lists(const Items& items, const Add& add) {
  Launch launch;
  Kernel kernel{};
  for (const auto& item : items) {
    add(launch, kernel, item);
    if (kernel.is_full()) launch.run(std::exchange(kernel, {}));
  }
  if (kernel.count > 0) launch.run(kernel);
}

}  // namespace braid::gpu
