#pragma once

// What braid does to a tensor below its public interface. LibTorch promises no stable interface for any of this, so the
// rest of braid reaches it only through this header.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <memory>
#include <string>

namespace braid::detail {

/// A key that two handles share exactly if they are the same tensor. LibTorch's optimisers index their state by it.
using TensorId = void*;
inline TensorId id_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

/// A key that two tensors share exactly if they have the same memory.
inline const void* storage_id(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

/// Whether the tensor stands for a C++ scalar in an operator's arguments.
inline bool is_wrapped_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

/// An object that a tensor owns, and calls whenever backward has added to its `.grad`. The object stays with the tensor
/// through `set_data`, `Module::to` and `torch::load`. A tensor has one such slot, which only Python uses otherwise.
using GradientListener = torch::autograd::PostAccumulateGradHook;
std::unique_ptr<GradientListener>& gradient_listener(const at::Tensor& tensor);

/// Counts a write to the tensor's memory that autograd has not seen.
void bump_version(const at::Tensor& tensor);

/// The tensor's version. An inference tensor has none, and counts as unchanged.
inline int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

/// Makes a write to either tensor count as a new version of both.
void share_version(const at::Tensor& tensor, const at::Tensor& with);

/// Gives the tensor other memory, and keeps its shape and its place in every graph.
void set_storage(const at::Tensor& tensor, const at::Storage& storage);

/// Changes the tensor's shape and strides without looking at its memory.
void set_layout(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides);

/// The bytes of memory that a tensor of this layout spans.
size_t spanned_bytes(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);

/// Memory that has a size, but throws `message` when it is read or written.
at::Storage throwing_storage(size_t bytes, at::Device device, std::string message);

/// A tensor without elements, on `storage`. Making it calls no operator.
at::Tensor tensor_on(at::Storage storage, const at::TensorOptions& options);

/// The device of that type which this thread has selected.
at::Device current_device(at::DeviceType type);

/// A tensor with the shape, dtype and device of `like`, but without elements. Reading or writing it throws `message`.
at::Tensor throwing_placeholder(const at::Tensor& like, std::string message);

/// Makes every operator that takes the tensor, or a later alias of it, dispatch to `key` as well.
void add_dispatch_key(const at::Tensor& tensor, c10::DispatchKey key);

/// Whether the tensor is a result of `Tensor::data()` on a tensor that `add_dispatch_key` has marked.
bool is_data_alias(const at::Tensor& tensor);

/// Whether the tensor is the only one on memory that `torch::load` has read from a file.
bool is_deserialized(const at::Tensor& tensor);

}  // namespace braid::detail
