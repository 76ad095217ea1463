#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <future>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace braid {

/// The end of an asynchronous operation. Copies share one state. An operation keeps its tensors alive and completes
/// even if every copy of its future is dropped.
class Future {
 public:
  /// A future that is done.
  Future() = default;

  /// A future that is done when `block` returns. `block` runs once, inside the first `wait`.
  explicit Future(std::function<void()> block);
  explicit Future(std::future<void> future);
  explicit Future(std::shared_future<void> future);
  explicit Future(c10::intrusive_ptr<c10::ivalue::Future> future);

  /// Blocks until the operation is over. If it failed, every call throws its error.
  void wait() const;

  /// A future that waits for this one and then calls `next`, which returns nothing or a further future to wait for.
  /// `next` runs once, in the thread that waits, so continuations run in the program's own order. It does not run
  /// after a failure, or if nobody waits.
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

  /// A future that waits for every one of `futures`, in order, and then throws the first failure, if any.
  [[nodiscard]] static Future all(std::vector<Future> futures);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace braid
