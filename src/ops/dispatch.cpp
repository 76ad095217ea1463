#include "ops/dispatch.h"

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "autograd/forward_context.h"
#include "autograd/opaque.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <span>

namespace braid::ops {

PlainScope::PlainScope() : was_active_(std::exchange(braid::detail::forward_modes().plain_operators, true)) {}
PlainScope::~PlainScope() { braid::detail::forward_modes().plain_operators = was_active_; }
bool PlainScope::active() { return braid::detail::forward_modes().plain_operators; }

namespace detail {

void expect_shape(std::string_view what, const at::Tensor& tensor, at::IntArrayRef shape) {
  if (tensor.defined() && tensor.sizes() != shape) {
    throw UsageError("{} must have shape {}, but has {}", what, shape.vec(), tensor.sizes().vec());
  }
}

void expect_layout(std::string_view what, const at::Tensor& tensor, bool fits, std::string_view layout) {
  if (!fits) throw UsageError("{} must have shape {}, but has {}", what, layout, tensor.sizes().vec());
}

void check_rope_table(const at::Tensor& table, const at::Tensor& heads) {
  if (!table.defined()) return;
  const bool has_rows = table.dim() == 2 || (table.dim() == 3 && table.size(0) == heads.size(0));
  const bool fits = has_rows && table.size(-2) == heads.size(1) && table.size(-1) > 0 && table.size(-1) % 2 == 0 &&
                    table.size(-1) <= heads.size(3);
  if (!fits) {
    throw UsageError(
        "the RoPE table must have {} rows and an even width of at most the head size, {}, once or for each of the {} "
        "sequences, but has shape {}",
        heads.size(1), heads.size(3), heads.size(0), table.sizes().vec());
  }
  if (table.scalar_type() != at::kFloat || table.device() != heads.device()) {
    throw UsageError("the RoPE table must be Float on {}, but is {} on {}", heads.device().str(),
                     c10::toString(table.scalar_type()), table.device().str());
  }
}

bool is_autocast(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
}

at::Tensor autocast(const at::Tensor& tensor) {
  if (!is_autocast(tensor)) return tensor;
  const at::DeviceType device = tensor.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

std::vector<int64_t> with_width(const at::Tensor& tensor, int64_t width) {
  auto shape = tensor.sizes().vec();
  shape.back() = width;
  return shape;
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
  // Reading the indices from another device would stall it, so that device checks them. Its lookups cannot be relied
  // on for that: under tensor parallelism, every rank takes a wrong index for another rank's.
  if (!result.is_cpu()) {
    const at::Tensor valid = (ignored ? result.masked_fill(result == *ignored, 0) : result);
    at::_assert_async((valid.clamp(0, count - 1) == valid).all(),
                      fmt::format("a {} is outside the vocabulary, which runs from 0 to {}", what, count - 1));
    return result;
  }
  const auto check = [what = std::string(what), count, ignored](Tensors all) {
    for (const int64_t index : std::span(all[0].const_data_ptr<int64_t>(), all[0].numel())) {
      if ((index < 0 || index >= count) && index != ignored)
        throw UsageError("{} {} is outside the vocabulary, which runs from 0 to {}", what, index, count - 1);
    }
    return all;
  };
  return braid::detail::call_opaque("check indices", check, {result})[0];
}

}  // namespace detail
}  // namespace braid::ops
