#include <braid/comm/future.h>

#include <exception>
#include <mutex>

namespace braid {

struct Future::State {
  std::mutex mutex;
  std::function<void()> block;
  std::exception_ptr failure;
  Future device_part;
};

Future::Future(std::function<void()> block) : state_(std::make_shared<State>()) { state_->block = std::move(block); }

Future::Future(std::future<void> future) : Future(future.share()) {}

Future::Future(std::shared_future<void> future) : Future([future = std::move(future)] { future.get(); }) {}

Future::Future(c10::intrusive_ptr<c10::ivalue::Future> future)
    : Future([future = std::move(future)] { future->waitAndThrow(); }) {}

void Future::wait() const {
  // A continuation may overwrite the very future that is being waited for.
  const auto state = state_;
  if (!state) return;
  const std::scoped_lock lock(state->mutex);
  if (const auto block = std::exchange(state->block, nullptr)) {
    try {
      block();
    } catch (...) {
      state->failure = std::current_exception();
    }
  }
  if (state->failure) std::rethrow_exception(state->failure);
}

Future Future::all(std::vector<Future> futures) {
  return Future([futures = std::move(futures)] {
    std::exception_ptr first;
    for (const Future& future : futures) {
      try {
        future.wait();
      } catch (...) {
        if (!first) first = std::current_exception();
      }
    }
    if (first) std::rethrow_exception(first);
  });
}

Future Future::device_part() const { return state_ && state_->device_part.state_ ? state_->device_part : *this; }

Future Future::of_parts(const Future& on_host, const Future& on_device) {
  Future both = all({on_host, on_device});
  both.state_->device_part = on_device;
  return both;
}

}  // namespace braid
