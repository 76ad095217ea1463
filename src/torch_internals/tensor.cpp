#include "torch_internals/tensor.h"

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

at::Tensor throwing_placeholder(const at::Tensor& like, std::string message) {
  const at::Storage storage(at::Storage::use_byte_size_t(), like.storage().nbytes(),
                            at::DataPtr(nullptr, like.device()));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
  at::Tensor placeholder = like.variable_data();
  set_storage(placeholder, storage);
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

}  // namespace braid::detail
