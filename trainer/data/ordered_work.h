#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace braid::data {

/// Runs tasks on several threads, and commits their results on the caller's thread in the order of their submission.
/// So the output, and the first error, are those of one thread. The caller's thread works too, and others start only
/// when there is work for them. Those others receive no signals.
class OrderedWork {
 public:
  using Commit = std::function<void()>;
  /// Takes the number of its thread, which is 0 for the caller's. An exception is thrown when its commit is due.
  using Task = std::function<Commit(size_t thread)>;

  explicit OrderedWork(size_t threads) : most_threads_(threads) {}
  OrderedWork(const OrderedWork&) = delete;
  OrderedWork& operator=(const OrderedWork&) = delete;
  /// Drops what has not been committed.
  ~OrderedWork();

  /// `bytes` is the size of the task's input. Works or waits while too much is uncommitted.
  void submit(Task task, size_t bytes);
  /// Calls `commit` after the commits of all earlier tasks.
  void then(Commit commit);
  /// Commits all tasks. Once a commit has thrown, this does nothing.
  void finish();

 private:
  /// Small tasks go to a thread together.
  struct Batch {
    std::vector<Task> tasks;
    size_t bytes = 0;
    std::vector<Commit> commits;
    bool is_done = false;
  };

  void queue_open_batch();
  void start_thread();
  void run_next(std::unique_lock<std::mutex>& lock, size_t thread);
  void commit_until(const std::function<bool()>& is_enough);

  size_t most_threads_;
  Batch open_;
  bool has_failed_ = false;
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable done_;
  std::deque<Batch> batches_;  // Uncommitted, in order.
  size_t taken_ = 0;           // How many of `batches_` a thread has taken.
  size_t bytes_ = 0;           // The sum over `batches_`.
  bool stops_ = false;
};

}  // namespace braid::data
