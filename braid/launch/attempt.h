#pragma once

#include <braid/base/memory.h>
#include <braid/launch/process.h>
#include <braid/watch/reports.h>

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

  /// Whether a signal to the launcher has asked for the end.
  bool signalled() const { return signal_ != 0; }

 private:
  bool look_at_ranks();
  Verdict explain(int rank, Process::Ending ending);
  void on_failure(Verdict failure, bool reported);
  void announce_failure();
  void on_signal(int signal);
  void stop(int signal, Clock::duration patience);
  void send_to_all(int signal) const;

  const SignalInbox& signals_;
  int first_rank_;
  bool orderly_;
  ReportInbox reports_;
  OomWatch oom_;
  std::list<Process> ranks_;

  int signal_ = 0;
  std::optional<Verdict> failure_;  // The first that the launcher heard of.
  std::optional<Verdict> verdict_;  // The ranks' own.
  bool announced_ = false;
  Clock::time_point announce_by_ = Clock::time_point::max();
  Clock::time_point kill_at_ = Clock::time_point::max();
};

/// Shows the user why the program fails.
void print_failure(const std::string& message);

}  // namespace braid::detail
