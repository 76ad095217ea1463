#pragma once

/// \file
/// The handle that every collective returns.

#include <ATen/core/ivalue.h>

#include <functional>
#include <future>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace braid {

/// A handle to an asynchronous operation, like c10d's `Work`. Copies of a future refer to the same operation. A
/// collective keeps its tensors alive, and completes even if every copy of its future is destroyed.
class Future {
 public:
  /// Makes a future that is already complete.
  Future() = default;

  /// Makes a future that completes when `block` returns. `block` runs once, inside the first `wait`.
  explicit Future(std::function<void()> block);
  /// Makes a future that completes with `future`, and throws its error.
  explicit Future(std::future<void> future);
  /// Makes a future that completes with `future`, and throws its error.
  explicit Future(std::shared_future<void> future);
  /// Makes a future that completes with a future of LibTorch's, such as c10d's `Work::getFuture` returns.
  explicit Future(c10::intrusive_ptr<c10::ivalue::Future> future);

  /// Blocks until the operation is complete. If the operation failed, every call of `wait` throws its error.
  void wait() const;

  /// Returns a future that waits for this one and then calls `next`, which returns nothing or a further future to wait
  /// for. `next` runs once, in the thread that waits, so continuations run in the program's own order. `next` does not
  /// run after a failure, or if nobody waits.
  template <typename Next>
  [[nodiscard]] Future then(Next next) const {
    return Future([first = *this, next = std::move(next)]() mutable {
      first.wait();
      if constexpr (std::is_same_v<std::invoke_result_t<Next&>, Future>) {
        next().wait();
      } else {
        next();
      }
    });
  }

  /// Returns a future that waits for every one of `futures`, in order, and then throws the first failure, if any.
  [[nodiscard]] static Future all(std::vector<Future> futures);

  /// \private For a collective over tensors on both the GPU and the CPU, returns the part for those on the GPU. Waiting
  /// for that part does not make the host wait for another rank. For any other future, returns the whole.
  [[nodiscard]] Future device_part() const;
  /// \private Returns the future of a collective that has a part on the CPU and a part on the GPU.
  [[nodiscard]] static Future of_parts(const Future& on_host, const Future& on_device);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace braid
