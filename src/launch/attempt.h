#pragma once

#include "launch/process.h"
#include "monitor/reports.h"
#include "support/memory.h"
#include "support/running_clock.h"

#include <list>
#include <optional>
#include <vector>

namespace braid::detail {

/// One run of a job's ranks on this host, from their start to the end of the last.
class Attempt {
 public:
  /// With `orderly`, ranks that are passed a signal may take their time to stop, and succeed by doing so.
  Attempt(std::vector<Process::Spec> ranks, int first_rank, const SignalInbox& signals, bool orderly);

  /// Returns the job's exit status, when the ranks have ended or it is time to kill them.
  int supervise();

  /// Whether a restart would be wrong, because a signal has asked for the end, or the ranks have done their work.
  bool is_last() const { return signalled() || (late_failure_ && !failure_); }

 private:
  bool signalled() const { return signal_ != 0; }
  void take_signals();
  int exit_status(bool running) const;
  bool look_at_ranks();
  Diagnosis explain(int rank, Process::Ending ending);
  void on_failure(Diagnosis failure, bool reported);
  void announce_failure();
  void on_signal(int signal);
  void stop(int signal, RunningClock::duration patience);
  void send_to_all(int signal) const;

  const SignalInbox& signals_;
  int first_rank_;
  bool orderly_;
  bool copies_;  // Whether the ranks are copies of this program, and not a user's, which may have uses for signals.
  ReportInbox reports_;
  OomWatch oom_;
  std::list<Process> ranks_;

  int signal_ = 0;
  int interrupts_ = 0;
  std::optional<Diagnosis> failure_;    // The first that the launcher heard of.
  std::optional<Diagnosis> diagnosis_;  // The ranks' own.
  std::optional<Diagnosis> late_failure_;
  bool announced_ = false;
  RunningClock::time_point announce_by_ = RunningClock::time_point::max();
  RunningClock::time_point kill_at_ = RunningClock::time_point::max();
  RunningClock::time_point busy_until_;  // Ranks that are at their last work are spared until then.
};

}  // namespace braid::detail
