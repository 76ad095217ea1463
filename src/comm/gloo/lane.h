#pragma once

#include "comm/c10d/calls.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace braid::detail {

/// A thread that sees operations to their end, in order. c10d finishes some work only when it is waited for, and drops
/// a transfer whose handle is dropped, so somebody must wait even when the user does not. After one has failed, the
/// ranks are out of step, and all later ones fail alike.
class Lane {
 public:
  /// Gets the operation's number in this lane.
  using Task = std::function<void(Lane& lane, uint64_t number)>;

  struct Ticket {
    uint64_t number = 0;
    std::shared_future<void> met;  ///< The peers have come to the operation.
    std::shared_future<void> done;
  };

  explicit Lane(bool of_transfers) : of_transfers_(of_transfers) {}
  /// Gives up the pending transfers. A collective cannot be given up, so this waits for it.
  ~Lane();

  Ticket add(Task task);
  /// Waits until nothing is pending, and says whether that happened in time.
  bool drain(Clock::duration patience);

  // For tasks.
  void complete(const std::vector<Call>& calls);
  void mark_met();

 private:
  struct Entry {
    Task task;
    std::promise<void> met;
    std::promise<void> done;
  };

  void run();

  bool of_transfers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  std::vector<Call> calls_;
  uint64_t added_ = 0;
  bool met_ = false;
  bool closing_ = false;
  std::thread thread_{[this] { run(); }};
};

}  // namespace braid::detail
