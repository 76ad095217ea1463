#include "comm/nccl/watchdog.h"

#include "comm/rendezvous.h"
#include "torch_internals/device.h"

#include <algorithm>
#include <ranges>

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
  for (Pending& pending : pending_ | std::views::reverse) {
    if (pending.launch.get() != &launch) continue;
    pending.waiting.emplace(*session_->record, launch.entry);
    return;
  }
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

bool Watchdog::is_done(const Pending& pending) const {
  const Launch& launch = *pending.launch;
  session_->throw_if_aborted();
  if (launch.backend->getError() != c10d::ErrorType::SUCCESS) {
    session_->fail(Alarm::Kind::Loss,
                   fmt::format("rank {} got an error from NCCL in {}; NCCL_DEBUG=WARN shows its cause", session_->rank,
                               launch.entry.describe()));
  }
  const bool is_enqueued = launch.is_enqueued;
  if (is_enqueued && launch.done.query()) {
    // Every peer has called the operation, so its comparison is on the way.
    launch.comparison->wait();
    return true;
  }
  if (RunningClock::now() <= pending.deadline) return false;
  session_->time_out(is_enqueued ? "its GPU to finish " + launch.entry.describe()
                                 : fmt::format("NCCL to connect for {}; check NCCL_SOCKET_IFNAME and the firewall",
                                               launch.entry.describe()));
}

// Only this thread erases from the list, so its iterators stay valid while the lock is released.
void Watchdog::look(std::unique_lock<std::mutex>& lock) {
  for (auto pending = pending_.begin(); pending != pending_.end();) {
    lock.unlock();
    const bool done = is_done(*pending);
    lock.lock();
    pending = done ? pending_.erase(pending) : std::next(pending);
  }
}

}  // namespace braid::detail
