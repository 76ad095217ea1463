#include "data/ordered_work.h"

#include <csignal>
#include <system_error>
#include <utility>

namespace braid::data {

OrderedWork::~OrderedWork() {
  {
    const std::scoped_lock lock(mutex_);
    stops_ = true;
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void OrderedWork::submit(Task task, size_t bytes) {
  constexpr size_t kBytesOfBatch = 128 << 10;
  constexpr size_t kBytesOfTask = 256;
  constexpr size_t kBatchesOfThread = 4;
  constexpr size_t kMostBytes = 256 << 20;
  open_.tasks.push_back(std::move(task));
  open_.bytes += bytes + kBytesOfTask;
  if (open_.bytes < kBytesOfBatch) return;
  queue_open_batch();
  commit_until([this] { return batches_.size() < kBatchesOfThread * most_threads_ && bytes_ < kMostBytes; });
}

void OrderedWork::then(Commit commit) {
  submit([commit = std::move(commit)](size_t /*thread*/) { return commit; }, 0);
}

void OrderedWork::finish() {
  if (has_failed_) return;
  queue_open_batch();
  commit_until([this] { return batches_.empty(); });
}

void OrderedWork::queue_open_batch() {
  const std::scoped_lock lock(mutex_);
  bytes_ += batches_.emplace_back(std::exchange(open_, {})).bytes;
  if (batches_.size() > taken_ + 1 && threads_.size() + 1 < most_threads_) start_thread();
  queued_.notify_one();
}

// A thread inherits its starter's mask of signals. A limit on threads only slows the work down.
void OrderedWork::start_thread() {
  sigset_t all{};
  sigset_t usual{};
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &usual);
  try {
    threads_.emplace_back([this, thread = threads_.size() + 1] {
      for (std::unique_lock lock(mutex_);; run_next(lock, thread)) {
        queued_.wait(lock, [this] { return stops_ || taken_ < batches_.size(); });
        if (stops_) return;
      }
    });
  } catch (const std::system_error&) {
    most_threads_ = threads_.size() + 1;
  }
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
}

void OrderedWork::run_next(std::unique_lock<std::mutex>& lock, size_t thread) {
  Batch& batch = batches_[taken_++];
  lock.unlock();
  try {
    for (Task& task : batch.tasks) batch.commits.push_back(std::exchange(task, {})(thread));
  } catch (...) {
    batch.commits.emplace_back([error = std::current_exception()] { std::rethrow_exception(error); });
  }
  lock.lock();
  batch.is_done = true;
  done_.notify_one();
}

void OrderedWork::commit_until(const std::function<bool()>& is_enough) {
  for (std::unique_lock lock(mutex_);;) {
    if (!batches_.empty() && batches_.front().is_done) {
      const Batch batch = std::move(batches_.front());
      batches_.pop_front();
      --taken_;
      bytes_ -= batch.bytes;
      lock.unlock();
      has_failed_ = true;
      for (const Commit& commit : batch.commits) commit();
      has_failed_ = false;
      lock.lock();
    } else if (is_enough()) {
      return;
    } else if (taken_ < batches_.size()) {
      run_next(lock, 0);
    } else {
      done_.wait(lock);
    }
  }
}

}  // namespace braid::data
