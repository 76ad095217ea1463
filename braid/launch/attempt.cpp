#include <braid/launch/attempt.h>

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

namespace braid::detail {
namespace {

constexpr int kSignalStatus = 128;
/// How long the others have to say where a rank was that ended without a word.
constexpr std::chrono::seconds kPatienceForVerdict{1};
/// How long ranks have to end by themselves before they are killed.
constexpr std::chrono::seconds kPatienceAfterFailure{1};
constexpr std::chrono::seconds kPatienceAfterSignal{10};

}  // namespace

void print_failure(const std::string& message) { std::fprintf(stderr, "braid: %s\n", message.c_str()); }

Attempt::Attempt(std::vector<Process::Spec> ranks, int first_rank, const SignalInbox& signals, bool orderly)
    : signals_(signals), first_rank_(first_rank), orderly_(orderly) {
  for (Process::Spec& spec : ranks) {
    spec.variables[kLauncherVariable] = reports_.address();
    ranks_.emplace_back(spec, signals_);
  }
}

int Attempt::supervise() {
  while (true) {
    while (const auto signal = signals_.take()) on_signal(*signal);
    const bool running = look_at_ranks();
    const auto now = Clock::now();
    if (failure_ && !announced_ && (verdict_ || !running || now >= announce_by_)) announce_failure();
    if (running && now < kill_at_) {
      constexpr int kMilliseconds = 100;
      std::array<pollfd, 2> inboxes{{{signals_.descriptor(), POLLIN, 0}, {reports_.descriptor(), POLLIN, 0}}};
      poll(inboxes.data(), inboxes.size(), failure_ || signalled() ? kMilliseconds : 10 * kMilliseconds);
    } else if (failure_) {
      return failure_->status;
    } else {
      return signalled() && (running || !orderly_) ? kSignalStatus + signal_ : 0;
    }
  }
}

/// Acts on failures, and says whether any rank still runs.
bool Attempt::look_at_ranks() {
  std::vector<std::optional<Process::Ending>> endings;
  for (const Process& rank : ranks_) endings.push_back(rank.ending());
  oom_.look();
  // Reports are read second, so that a rank that has ended has had its say.
  while (auto report = reports_.take()) {
    const bool has_reason = !report->verdict.headline.empty();
    if (report->kind == Report::Kind::Failure) on_failure(report->verdict, has_reason);
    if (report->kind == Report::Kind::Verdict && !verdict_) verdict_ = report->verdict;
  }
  for (int rank = first_rank_; const auto& ending : endings) {
    if (ending && (ending->signal != 0 || ending->status != 0)) on_failure(explain(rank, *ending), /*reported=*/false);
    ++rank;
  }
  return std::ranges::any_of(endings, [](const auto& ending) { return !ending; });
}

Verdict Attempt::explain(int rank, Process::Ending ending) {
  if (signalled() && (ending.signal == signal_ || !orderly_)) return {rank, kSignalStatus + signal_};
  if (ending.signal == 0) {
    return {rank, ending.status == 2 ? 2 : 1, fmt::format("rank {} exited with status {}", rank, ending.status)};
  }
  if (ending.signal == SIGKILL && oom_.look()) return {rank, 1, describe_oom_kill(rank)};
  return {rank, 1, fmt::format("rank {} was ended by signal {} ({})", rank, ending.signal, strsignal(ending.signal))};
}

void Attempt::on_failure(Verdict failure, bool reported) {
  if (failure_) return;
  if (signalled() && !orderly_) failure.status = kSignalStatus + signal_;
  failure_ = std::move(failure);
  announce_by_ = Clock::now() + kPatienceForVerdict;
  if (failure_->status > kSignalStatus) {
    announced_ = true;
    if (orderly_) kill_at_ = Clock::now();
  } else if (reported) {
    verdict_ = failure_;
  }
}

// The launcher knows best how a rank ended, and the ranks know where it was and whether another was to blame.
void Attempt::announce_failure() {
  announced_ = true;
  if (verdict_ && verdict_->rank == failure_->rank && !failure_->headline.empty()) {
    failure_->context = verdict_->context;
  } else if (verdict_) {
    failure_ = verdict_;
  }
  if (!failure_->headline.empty()) print_failure(failure_->message());
  stop(SIGTERM, kPatienceAfterFailure);
}

void Attempt::on_signal(int signal) {
  if (signal == SIGCHLD) return;
  const bool asks_to_save = signal == SIGTERM || signal == SIGUSR1;
  if (signal == SIGUSR2 || (signal == SIGUSR1 && !orderly_)) {
    send_to_all(signal);
  } else if (signal == SIGTSTP) {
    send_to_all(SIGSTOP);
    raise(SIGSTOP);
    send_to_all(SIGCONT);
  } else if (!signalled()) {
    signal_ = signal;
    const bool saves = orderly_ && (asks_to_save || signal == SIGINT);
    if (saves && signal == SIGINT) print_failure("stopping after this step; Ctrl-C again stops at once");
    stop(signal, saves ? std::chrono::hours(24) : kPatienceAfterSignal);
  } else if (!orderly_ || !asks_to_save) {
    signal_ = signal;
    kill_at_ = Clock::now();
  }
}

void Attempt::stop(int signal, Clock::duration patience) {
  kill_at_ = std::min(kill_at_, Clock::now() + patience);
  send_to_all(signal);
  send_to_all(SIGCONT);
}

void Attempt::send_to_all(int signal) const {
  for (const Process& rank : ranks_) rank.send(signal);
}

}  // namespace braid::detail
