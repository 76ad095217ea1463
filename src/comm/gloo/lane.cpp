#include "comm/gloo/lane.h"

#include <braid/error.h>

#include <ATen/core/LegacyTypeDispatch.h>

namespace braid::detail {

Lane::~Lane() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
    for (const Call& call : calls_) {
      if (of_transfers_) call.work->abort();
    }
  }
  changed_.notify_all();
  thread_.join();
}

Lane::Ticket Lane::add(Task task) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_.emplace_back(Entry{std::move(task)});
  changed_.notify_all();
  return {++added_, entry.met.get_future().share(), entry.done.get_future().share()};
}

bool Lane::drain(Clock::duration patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return entries_.empty(); });
}

void Lane::complete(const std::vector<Call>& calls) {
  {
    const std::scoped_lock lock(mutex_);
    if (closing_ && of_transfers_) throw Error("it was given up");
    calls_ = calls;
  }
  // The timeout starts when the user waits, and is kept by the future.
  for (const Call& call : calls) {
    if (!call.work->wait(kNoTimeout)) throw Error("it was given up");
    call.unpack();
  }
  const std::scoped_lock lock(mutex_);
  calls_.clear();
}

void Lane::mark_met() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(met_, true)) entries_.front().met.set_value();
}

void Lane::run() {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  std::exception_ptr failure;
  for (uint64_t number = 1;; ++number) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !entries_.empty(); });
    if (entries_.empty()) return;
    met_ = false;
    Task task = std::move(entries_.front().task);
    lock.unlock();
    try {
      if (!failure) task(*this, number);
    } catch (...) {
      failure = std::current_exception();
    }
    task = nullptr;
    mark_met();
    lock.lock();
    auto done = std::move(entries_.front().done);
    entries_.pop_front();
    failure ? done.set_exception(failure) : done.set_value();
    changed_.notify_all();
  }
}

}  // namespace braid::detail
