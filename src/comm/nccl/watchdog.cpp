#include "comm/nccl/watchdog.h"

#include "comm/rendezvous.h"
#include "torch_internals/device.h"

#include <algorithm>

namespace braid::detail {

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  wake_.notify_all();
  thread_.join();
}

void Watchdog::watch(std::shared_ptr<const Launch> launch) {
  const std::scoped_lock lock(mutex_);
  Pending& pending = pending_.emplace_back();
  pending.launch = std::move(launch);
  pending.deadline = session_->deadline();
}

void Watchdog::note_wait(const Launch& launch) {
  session_->communicators->rely_on(launch.comparison);
  const std::scoped_lock lock(mutex_);
  const auto found = std::find_if(pending_.rbegin(), pending_.rend(),
                                  [&](const Pending& pending) { return pending.launch.get() == &launch; });
  if (found != pending_.rend()) found->waiting.emplace(*session_->record, launch.entry);
}

Watchdog::Left Watchdog::drain() {
  const auto is_wanted = [](const Pending& pending) { return pending.waiting || !pending.launch->is_receive; };
  const auto patience = RunningClock::now() + std::chrono::seconds(1);
  std::unique_lock lock(mutex_);
  draining_ = true;
  wake_.notify_all();
  while (std::ranges::any_of(pending_, is_wanted)) {
    if (closed_ || (session_->abandoning() && RunningClock::now() > patience)) return Left::Work;
    wake_.wait_for(lock, kWatchInterval);
  }
  return pending_.empty() ? Left::Nothing : Left::UnwantedReceives;
}

void Watchdog::run() {
  try {
    // Or CUDA would make this thread a context on the first GPU.
    set_current_device(session_->device);
    std::unique_lock lock(mutex_);
    while (!closed_) {
      look(lock);
      wake_.notify_all();
      if (!closed_) wake_.wait_for(lock, draining_ ? std::chrono::milliseconds(1) : kWatchInterval);
    }
  } catch (const std::exception& error) {
    session_->communicators->abort(plain_message(error));
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
}

// Only this thread erases from the list, so its iterators stay valid while the lock is released.
void Watchdog::look(std::unique_lock<std::mutex>& lock) {
  for (auto pending = pending_.begin(); pending != pending_.end();) {
    const Launch& launch = *pending->launch;
    lock.unlock();
    session_->throw_if_aborted();
    const bool is_done = launch.done.query();
    // Every peer has called an operation that is done, so its comparison is on the way.
    if (is_done) launch.comparison->wait();
    if (!is_done && RunningClock::now() > pending->deadline)
      session_->time_out("its GPU to finish " + launch.entry.describe());
    lock.lock();
    pending = is_done ? pending_.erase(pending) : std::next(pending);
  }
}

}  // namespace braid::detail
