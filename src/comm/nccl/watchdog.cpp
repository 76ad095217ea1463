#include "comm/nccl/watchdog.h"

#include "torch_internals/device.h"

namespace braid::detail {

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  closing_.notify_all();
  thread_.join();
}

void Watchdog::watch(std::shared_ptr<const c10::Event> done, std::string operation) {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  pending_.push_back({std::move(done), std::move(operation), session_->deadline()});
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  try {
    // Or CUDA would make this thread a context on the first GPU.
    set_current_device(session_->device);
    while (!closing_.wait_for(lock, kWatchInterval, [this] { return closed_; })) {
      pending_.remove_if([](const Entry& entry) { return entry.done->query(); });
      if (!pending_.empty() && RunningClock::now() > pending_.front().deadline) {
        session_->time_out("its GPU to finish " + pending_.front().operation);
      }
    }
  } catch (...) {
    failure_ = std::current_exception();
  }
}

}  // namespace braid::detail
