#include "ops/dispatch.h"

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "kernels/cpu/kernels.h"

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <mutex>
#include <span>

namespace braid::ops {
namespace {

thread_local int plain_scopes = 0;

/// Whether the tensor has elements, and they are all that there is to it: no lazy negation, batching or tangent.
bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.numel() > 0 && !tensor.is_neg() &&
         !at::isTensorSubclassLike(tensor) && !tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace

PlainScope::PlainScope() { ++plain_scopes; }
PlainScope::~PlainScope() { --plain_scopes; }
bool PlainScope::active() { return plain_scopes > 0; }

namespace detail {

bool can_fuse(at::TensorList tensors) {
  static std::once_flag at_first_use;
  std::call_once(at_first_use, cpu::limit_instructions);
  const auto dtype = tensors.front().scalar_type();
  if (PlainScope::active() || at::autocast::is_autocast_enabled(at::kCPU)) return false;
  return (dtype == at::kFloat || dtype == at::kBFloat16) && std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
           return !tensor.defined() || (tensor.scalar_type() == dtype && is_plain_memory(tensor));
         });
}

at::Tensor widen(const at::Tensor& tensor) { return tensor.to(at::promote_types(tensor.scalar_type(), at::kFloat)); }

at::Tensor as_matrix(const at::Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return tensor.reshape({c10::multiply_integers(sizes.begin(), sizes.end() - 1), sizes.back()});
}

at::Tensor checked_indices(std::string_view what, const at::Tensor& indices, int64_t count,
                           std::optional<int64_t> ignored) {
  if (!at::isIntegralType(indices.scalar_type(), /*includeBool=*/false)) {
    throw UsageError("{}s must be integers, but are {}", what, c10::toString(indices.scalar_type()));
  }
  auto result = indices.to(at::kLong).contiguous();
  // Reading them from another device would stall it, and its own kernels check them.
  if (!result.is_cpu()) return result;
  for (const int64_t index : std::span(result.const_data_ptr<int64_t>(), result.numel())) {
    if ((index < 0 || index >= count) && index != ignored) {
      throw UsageError("{} {} is outside the vocabulary, which runs from 0 to {}", what, index, count - 1);
    }
  }
  return result;
}

}  // namespace detail
}  // namespace braid::ops
