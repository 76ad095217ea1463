#pragma once

// The work that a rank does between its job's failure and its own end, such as saving a checkpoint.

#include <chrono>
#include <csignal>
#include <functional>
#include <thread>

namespace braid::detail {

/// Sets the process's last work. Several threads may call `work` at once, and each call returns when it is done.
void set_last_work(std::function<void()> work);

/// Has the last work done, if there is any. If it is stuck, the call returns when a `BusySignal` would stop.
void do_last_work();

/// A launcher sends SIGTERM to the ranks of a job that has lost one. While this object lives, a SIGTERM that would end
/// the process at once first leaves the job a moment to notice a failure, and then the time for its last work.
class DeferredTermination {
 public:
  DeferredTermination();
  DeferredTermination(const DeferredTermination&) = delete;
  DeferredTermination& operator=(const DeferredTermination&) = delete;
  ~DeferredTermination();

 private:
  struct sigaction replaced_{};
  std::thread thread_;
};

/// For as long as this object lives, it keeps the rank's launcher from killing the rank, and calls `beat` twice a
/// second. It stops after the job's timeout, since the work is then stuck.
class BusySignal {
 public:
  explicit BusySignal(std::function<void()> beat);

 private:
  std::jthread thread_;
};

}  // namespace braid::detail
