#include "torch_internals/tensor.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/variable.h>

namespace braid::detail {
namespace {

/// LibTorch shows a tensor's dispatch keys for writing only to subclasses of its implementation.
struct KeySetAccess : at::TensorImpl {
  static constexpr auto kKeySet = &KeySetAccess::key_set_;
};

}  // namespace

std::unique_ptr<GradientListener>& gradient_listener(const at::Tensor& tensor) {
  return torch::autograd::impl::materialize_autograd_meta(tensor)->post_acc_grad_hooks_;
}

void bump_version(const at::Tensor& tensor) { torch::autograd::impl::bump_version(tensor); }

void share_version(const at::Tensor& tensor, const at::Tensor& with) {
  tensor.unsafeGetTensorImpl()->set_version_counter(with.unsafeGetTensorImpl()->version_counter());
}

void set_storage(const at::Tensor& tensor, const at::Storage& storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
}

void set_layout(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

size_t spanned_bytes(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
}

at::Storage throwing_storage(size_t bytes, at::Device device, std::string message) {
  at::Storage storage(at::Storage::use_byte_size_t(), bytes, at::DataPtr(nullptr, device));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
  return storage;
}

at::Tensor tensor_on(at::Storage storage, const at::TensorOptions& options) {
  return at::detail::make_tensor<at::TensorImpl>(std::move(storage), c10::DispatchKeySet(options.computeDispatchKey()),
                                                 options.dtype());
}

at::Device current_device(at::DeviceType type) { return c10::impl::VirtualGuardImpl(type).getDevice(); }

at::Tensor throwing_placeholder(const at::Tensor& like, std::string message) {
  at::Tensor placeholder = like.variable_data();
  set_storage(placeholder, throwing_storage(like.storage().nbytes(), like.device(), std::move(message)));
  return placeholder;
}

void add_dispatch_key(const at::Tensor& tensor, c10::DispatchKey key) {
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*KeySetAccess::kKeySet;
  keys = keys.add(key);
  torch::autograd::impl::materialize_autograd_meta(tensor);  // See `is_data_alias`.
}

// A marked tensor has autograd metadata. A view of it, or a result of `detach`, shares its version counter.
bool is_data_alias(const at::Tensor& tensor) {
  const at::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.autograd_meta() == nullptr && impl.version_counter().unique();
}

// The memory that operators allocate can be resized, and the unpickler's cannot.
bool is_deserialized(const at::Tensor& tensor) {
  return tensor.has_storage() && !tensor.storage().resizable() && tensor.storage().unique();
}

}  // namespace braid::detail
