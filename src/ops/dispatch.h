#pragma once

// Helpers that the operators' sources share: calling the dispatcher, checking arguments, and running on threads.

#include "torch_internals/threads.h"

#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

namespace braid::ops::detail {

using OptionalTensor = std::optional<at::Tensor>;

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

/// Calls the operator `name`, whose implementation is `Function`, through the dispatcher, where a tracer can see it.
template <auto Function, typename... Args>
auto dispatch(const char* name, const Args&... args) {
  using Signature = std::remove_pointer_t<decltype(Function)>;
  static const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  return handle.call(args...);
}

/// Calls `body(i)` for each i below `count` on the intra-op threads, if calls of `work` elements each are worth it.
template <typename Body>
void parallel_each(int64_t count, int64_t work, const Body& body) {
  constexpr int64_t kWorthAThread = 1 << 15;
  constexpr int64_t kRunsOfAThread = 8;
  const int64_t threads =
      std::min<int64_t>(at::get_num_threads(), at::ceil_div(count, at::ceil_div(kWorthAThread, work)));
  const int64_t run = at::ceil_div(count, std::max<int64_t>(threads, 1) * kRunsOfAThread);
  // Each thread takes the next run when it is free, since cores that are shared with others are seldom equally fast.
  std::atomic<int64_t> next = 0;
  braid::detail::parallel_for(threads, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t first = next.fetch_add(run); first < count; first = next.fetch_add(run)) {
      for (int64_t i = first; i < std::min(count, first + run); ++i) body(i);
    }
  });
}

/// Throws unless `tensor` is undefined or has the shape.
void expect_shape(std::string_view what, const at::Tensor& tensor, at::IntArrayRef shape);

/// Throws unless `fits`. `layout` describes the shape that would fit, such as "[out, in]".
void expect_layout(std::string_view what, const at::Tensor& tensor, bool fits, std::string_view layout);

/// Throws unless `table` is undefined, or can rotate `heads` [batch, seq, heads, head_dim].
void check_rope_table(const at::Tensor& table, const at::Tensor& heads);

/// Whether autocast is on for the tensor's device.
bool is_autocast(const at::Tensor& tensor);

/// `tensor` in the dtype that autocast gives the operands of a matrix product. Without autocast, the tensor itself.
at::Tensor autocast(const at::Tensor& tensor);

/// The shape of `tensor`, with `width` as its last dimension.
std::vector<int64_t> with_width(const at::Tensor& tensor, int64_t width);

/// `tensor` in float32 if its dtype is narrower.
at::Tensor widen(const at::Tensor& tensor);

/// `tensor` [..., n] as [rows, n], also when it is empty.
at::Tensor as_matrix(const at::Tensor& tensor);

/// `indices` as contiguous int64. On the CPU, throws unless each is in [0, count) or is `ignored`.
at::Tensor checked_indices(std::string_view what, const at::Tensor& indices, int64_t count,
                           std::optional<int64_t> ignored = std::nullopt);

}  // namespace braid::ops::detail
