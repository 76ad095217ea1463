#pragma once

// What the operators' sources share. Not part of the public interface.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <string_view>
#include <type_traits>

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

/// Whether an operator should run its fused form on `tensors`, of which the undefined ones do not count.
bool can_fuse(at::TensorList tensors);

/// How many runs of `size` it takes to cover `total`.
constexpr int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }

/// Calls `body(i)` for each i below `count` on the intra-op threads, if calls of `work` elements each are worth it.
template <typename Body>
void parallel_each(int64_t count, int64_t work, const Body& body) {
  constexpr int64_t kWorthAThread = 1 << 15;
  constexpr int64_t kRunsOfAThread = 8;
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), pieces(count, pieces(kWorthAThread, work)));
  const int64_t run = pieces(count, std::max<int64_t>(threads, 1) * kRunsOfAThread);
  // Each takes the next run when it is free, since cores that are shared with others are seldom equally fast.
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t first = next.fetch_add(run); first < count; first = next.fetch_add(run)) {
      for (int64_t i = first; i < std::min(count, first + run); ++i) body(i);
    }
  });
}

/// `tensor` in float32 if its dtype is narrower.
at::Tensor widen(const at::Tensor& tensor);

/// `tensor` [..., n] as [rows, n], also when it is empty.
at::Tensor as_matrix(const at::Tensor& tensor);

/// `indices` as contiguous int64. On the CPU, throws unless each is in [0, count) or is `ignored`.
at::Tensor checked_indices(std::string_view what, const at::Tensor& indices, int64_t count,
                           std::optional<int64_t> ignored = std::nullopt);

}  // namespace braid::ops::detail
