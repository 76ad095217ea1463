#pragma once

// Every rank has a thread that tells rank 0's, several times a second, what its record says. At an alarm, rank 0
// listens for a moment longer, diagnoses, and gives all ranks the diagnosis. A rank that has lost rank 0 diagnoses for
// itself. The monitors have connections of their own, since the job's are stuck when they are needed.

#include "monitor/diagnosis.h"
#include "monitor/wire.h"
#include "support/memory.h"
#include "support/running_clock.h"

#include <atomic>
#include <condition_variable>
#include <functional>
#include <set>
#include <thread>

namespace braid::detail {

class Monitor {
 public:
  struct Setup {
    int rank = 0;
    std::vector<int> hosts;  ///< The host of each rank.
    std::chrono::duration<double> timeout{};
    bool one_terminal = false;  ///< Whether the output of all hosts comes together.
    std::shared_ptr<const Record> record;
    /// Called in the monitor's thread when the job has failed, before this rank tells anyone why.
    std::function<void(const Diagnosis&)> before_reporting;
    std::string job;  ///< What the keys of the job's groups begin with. The record may also show other jobs' groups.
  };

  /// Trades one text among all ranks.
  using Exchange = std::function<std::vector<std::string>(const std::string&)>;

  /// Connects the ranks' monitors through `address` on rank 0, and makes this one the process's. Collective.
  static std::shared_ptr<Monitor> start(Setup setup, const std::string& address, const Exchange& exchange);

  /// The monitor of the job that this process joined last, if any. A monitor outlives the job's groups.
  static std::shared_ptr<Monitor> current();

  /// Has `handler` called, in the monitor's thread, when a job of this process has failed.
  static void on_diagnosis(std::function<void(const Diagnosis&)> handler);

  /// Has every monitor marked as done when the process exits. This is for programs that need not destroy their groups.
  static void mark_all_done_at_exit();

  Monitor(Setup setup, std::map<int, Wire> wires);
  ~Monitor();

  /// Returns the job's first cause, within a few seconds.
  Diagnosis raise(Alarm::Kind kind, std::string message, int status = 1);

  /// The cause of the job's failure, or null until the job has failed.
  const Diagnosis* diagnosis() const { return decided_ ? &diagnosis_ : nullptr; }
  std::chrono::duration<double> timeout() const { return setup_.timeout; }

  /// Whether this rank is the one to show the diagnosis on its terminal.
  bool prints_diagnosis() const { return prints_diagnosis_; }

  /// Says that this rank needs the others no more, so that its end is no death.
  void mark_done();

 private:
  struct Peer {
    std::optional<Wire> wire;
    Status status;
    RunningClock::time_point heard = RunningClock::now();
  };

  void run();
  void listen(int rank, Peer& peer);
  void send_status();
  std::chrono::duration<double> tolerated_silence() const;
  void notice_silence(RunningClock::time_point now);
  void take(const Alarm& alarm);
  void diagnose_when_ready(RunningClock::time_point now);
  void decide(Diagnosis diagnosis, const std::set<int>& speakers);
  Status own_status();
  void wake() const;

  const Setup setup_;
  const RunningClock::duration beat_;
  const Pipe waker_{O_NONBLOCK};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Peer> peers_;  // Rank 0 has all other ranks as peers, and they have only rank 0.
  OomWatch oom_;
  std::optional<Alarm> alarm_;
  RunningClock::time_point alarm_time_;
  bool done_ = false;
  bool closing_ = false;

  Diagnosis diagnosis_;
  bool prints_diagnosis_ = false;
  std::atomic<bool> decided_ = false;
  std::thread thread_;
};

}  // namespace braid::detail
