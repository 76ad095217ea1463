#include "launch/attempt.h"

#include "support/console.h"
#include "support/resource_limits.h"
#include "support/signals.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

namespace braid::detail {
namespace {

constexpr int kSignalStatus = 128;
/// How long the others have to say where a rank was that ended without a word.
constexpr std::chrono::seconds kPatienceForDiagnosis{1};
/// How long ranks have to end by themselves before they are killed.
constexpr std::chrono::seconds kPatienceAfterFailure{1};
constexpr std::chrono::seconds kPatienceWhileBusy{2};
constexpr std::chrono::seconds kPatienceAfterSignal{10};

}  // namespace

Attempt::Attempt(std::vector<Process::Spec> ranks, int first_rank, const SignalInbox& signals, bool orderly)
    : signals_(signals), first_rank_(first_rank), orderly_(orderly), copies_(ranks.front().body) {
  for (Process::Spec& spec : ranks) {
    spec.variables[kLauncherVariable] = reports_.address();
    ranks_.emplace_back(spec, signals_);
  }
}

int Attempt::supervise() {
  while (true) {
    take_signals();
    const bool running = look_at_ranks();
    // One that has come meanwhile must still keep the next attempt from starting.
    if (!running) take_signals();
    const auto now = RunningClock::now();
    if (failure_ && !announced_ && (diagnosis_ || !running || now >= announce_by_)) announce_failure();
    if (!running || (now >= kill_at_ && (now >= busy_until_ || interrupts_ > 1))) return exit_status(running);
    const std::chrono::milliseconds pause =
        failure_ || signalled() ? RunningClock::kReadEvery : std::chrono::seconds(1);
    std::array<pollfd, 2> inboxes{{{signals_.descriptor(), POLLIN, 0}, {reports_.descriptor(), POLLIN, 0}}};
    poll(inboxes.data(), inboxes.size(), static_cast<int>(pause.count()));
  }
}

void Attempt::take_signals() {
  while (const auto signal = signals_.take()) on_signal(*signal);
}

int Attempt::exit_status(bool running) const {
  if (failure_) return failure_->status;
  if (signalled() && (running || !orderly_)) return kSignalStatus + signal_;
  if (!late_failure_) return 0;
  write_notice(late_failure_->message());
  return late_failure_->status;
}

/// Acts on failures, and says whether any rank still runs.
bool Attempt::look_at_ranks() {
  std::vector<std::optional<Process::Ending>> endings;
  for (const Process& rank : ranks_) endings.push_back(rank.ending());
  oom_.look();
  // Reports are read second, so that a rank that has ended has had its say.
  while (auto report = reports_.take()) {
    const bool has_reason = !report->diagnosis.headline.empty();
    if (report->kind == Report::Kind::Failure) on_failure(report->diagnosis, has_reason);
    if (report->kind == Report::Kind::Busy) busy_until_ = RunningClock::now() + kPatienceWhileBusy;
    if (report->kind == Report::Kind::Diagnosis && !diagnosis_) diagnosis_ = report->diagnosis;
    if (report->kind == Report::Kind::LateFailure && !late_failure_) late_failure_ = report->diagnosis;
  }
  for (int rank = first_rank_; const auto& ending : endings) {
    if (ending && (ending->signal != 0 || ending->status != 0)) on_failure(explain(rank, *ending), /*reported=*/false);
    ++rank;
  }
  return std::ranges::any_of(endings, [](const auto& ending) { return !ending; });
}

Diagnosis Attempt::explain(int rank, Process::Ending ending) {
  const bool stopped = std::ranges::count(stop_signals(), ending.signal) > 0;
  if (signalled() && (stopped || !orderly_)) return {rank, kSignalStatus + signal_};
  if (ending.signal == SIGKILL && oom_.look()) return {rank, 1, describe_oom_kill(rank)};
  const std::string how = ending.signal == 0 ? fmt::format("rank {} exited with status {}", rank, ending.status)
                                             : fmt::format("rank {} was ended by signal {} ({})", rank, ending.signal,
                                                           strsignal(ending.signal));
  // OpenMP and MKL end the process themselves when they are refused memory or a thread.
  return {rank, ending.status == 2 ? 2 : 1, stopped || ending.signal == SIGKILL ? how : with_tight_limits(how)};
}

void Attempt::on_failure(Diagnosis failure, bool reported) {
  if (failure_) return;
  if (signalled() && !orderly_) failure.status = kSignalStatus + signal_;
  failure_ = std::move(failure);
  announce_by_ = RunningClock::now() + kPatienceForDiagnosis;
  if (failure_->status > kSignalStatus) {
    announced_ = true;
    if (orderly_) stop(SIGTERM, kPatienceAfterFailure);
  } else if (reported) {
    diagnosis_ = failure_;
  }
}

// The launcher knows best how a rank ended, and the ranks know where it was and whether another was to blame.
void Attempt::announce_failure() {
  announced_ = true;
  if (diagnosis_ && diagnosis_->rank == failure_->rank && !failure_->headline.empty()) {
    failure_->context = diagnosis_->context;
  } else if (diagnosis_) {
    failure_ = diagnosis_;
  }
  if (!failure_->headline.empty()) write_notice(failure_->message());
  stop(SIGTERM, kPatienceAfterFailure);
}

void Attempt::on_signal(int signal) {
  if (signal == SIGCHLD) return;
  if (!copies_ && (signal == SIGUSR2 || (signal == SIGUSR1 && !orderly_))) {
    send_to_all(signal);
  } else if (signal == SIGTSTP) {
    send_to_all(SIGSTOP);
    raise(SIGSTOP);
    send_to_all(SIGCONT);
  } else if (signal == SIGINT && ++interrupts_ > 1) {
    signal_ = signal;
    kill_at_ = RunningClock::now();
  } else if (!signalled()) {
    signal_ = signal;
    // Never SIGINT for ranks that save: a cluster's launcher may have sent them one too, and two would end them.
    orderly_ ? stop(SIGTERM, std::chrono::hours(24)) : stop(signal, kPatienceAfterSignal);
    if (orderly_ && signal == SIGINT) {
      // So that a Ctrl-C that answers the notice is never taken for an echo.
      std::this_thread::sleep_for(kInterruptEchoTime);
      notice("stopping after this step; Ctrl-C again stops at once");
    }
  }
}

void Attempt::stop(int signal, RunningClock::duration patience) {
  kill_at_ = std::min(kill_at_, RunningClock::now() + patience);
  send_to_all(signal);
  send_to_all(SIGCONT);
}

void Attempt::send_to_all(int signal) const {
  for (const Process& rank : ranks_) rank.send(signal);
}

}  // namespace braid::detail
