#include <braid/base/cores.h>
#include <braid/base/error.h>
#include <braid/launch/launch.h>
#include <braid/launch/process.h>
#include <braid/launch/reports.h>
#include <braid/launch/signals.h>

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>

namespace braid {
namespace {

using detail::Process;
using detail::Report;

constexpr int kMostRanks = 512;
constexpr int kSignalStatus = 128;

/// How long ranks have to end by themselves before they are killed.
constexpr std::chrono::seconds kPatienceAfterFailure{1};
constexpr std::chrono::seconds kPatienceAfterSignal{10};

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0';
}

void print_failure(const std::string& message) { std::fprintf(stderr, "braid: %s\n", message.c_str()); }

/// A free port on loopback. It is bound but not listened on, so rank 0 can take it and the kernel gives it to nobody
/// else.
class ReservedPort {
 public:
  ReservedPort() {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    const int yes = 1;
    if (!socket_ || bind(socket_.get(), generic, length) != 0 || getsockname(socket_.get(), generic, &length) != 0 ||
        setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0) {
      throw Error("cannot find a free port on 127.0.0.1: {}", detail::system_reason());
    }
    number_ = ntohs(address.sin_port);
  }

  int number() const { return number_; }

 private:
  detail::Descriptor socket_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  int number_ = 0;
};

/// The report for a rank that failed without making one.
Report report_of(int rank, Process::Ending ending) {
  if (ending.signal == 0)
    return {rank, ending.status, fmt::format("rank {} exited with status {}", rank, ending.status)};
  return {rank, 1,
          fmt::format("rank {} was ended by signal {} ({}){}", rank, ending.signal, strsignal(ending.signal),
                      ending.signal == SIGKILL ? ". If nobody sent it, the host may have run out of memory" : "")};
}

class Job {
 public:
  Job(int ranks, const std::vector<std::string>& command) {
    Process::Spec spec{command,
                       {{"WORLD_SIZE", std::to_string(ranks)},
                        {"LOCAL_WORLD_SIZE", std::to_string(ranks)},
                        {"MASTER_ADDR", "127.0.0.1"},
                        {"MASTER_PORT", std::to_string(port_.number())},
                        {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                        {detail::kLauncherVariable, reports_.address()}}};
    if (!is_set("OMP_NUM_THREADS")) {
      spec.variables["OMP_NUM_THREADS"] = std::to_string(std::max(1, detail::usable_cores() / ranks));
    }
    for (int rank = 0; rank < ranks; ++rank) {
      spec.variables["RANK"] = spec.variables["LOCAL_RANK"] = std::to_string(rank);
      // The ranks are not in the terminal's foreground group, so reading from it would stop them.
      spec.reads_input = rank == 0 && isatty(STDIN_FILENO) == 0;
      ranks_.emplace_back(spec, signals_);
    }
  }

  /// Returns the job's exit status, when the ranks have ended or it is time to kill them.
  int supervise() {
    while (true) {
      while (const auto signal = signals_.take()) on_signal(*signal);
      if (!look_at_ranks() || Clock::now() >= deadline_) return status_;
      std::array<pollfd, 2> inboxes{{{signals_.descriptor(), POLLIN, 0}, {reports_.descriptor(), POLLIN, 0}}};
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
      poll(inboxes.data(), inboxes.size(), stopping() ? std::max(0, static_cast<int>(left.count())) : -1);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool stopping() const { return status_ != 0; }

  /// Acts on failures, and says whether any rank still runs.
  bool look_at_ranks() {
    std::vector<std::optional<Process::Ending>> endings;
    for (const Process& rank : ranks_) endings.push_back(rank.ending());
    // Reports are read second, so that a rank that has ended has had its say.
    while (const auto report = reports_.take()) on_failure(*report);
    for (int rank = 0; const auto& ending : endings) {
      if (ending && (ending->signal != 0 || ending->status != 0)) on_failure(report_of(rank, *ending));
      ++rank;
    }
    return std::ranges::any_of(endings, [](const auto& ending) { return !ending; });
  }

  void on_failure(const Report& report) {
    if (stopping()) return;
    const std::string culprit = fmt::format("rank {}", report.rank);
    const bool as_is = report.status == 2 || ranks_.size() == 1 || report.message.starts_with(culprit + " ");
    print_failure(as_is ? report.message : culprit + ": " + report.message);
    stop(report.status == 2 ? 2 : 1, SIGTERM, kPatienceAfterFailure);
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) return;
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      send_to_all(signal);
    } else if (signal == SIGTSTP) {
      send_to_all(SIGSTOP);
      raise(SIGSTOP);
      send_to_all(SIGCONT);
    } else if (stopping()) {
      deadline_ = Clock::now();
    } else {
      stop(kSignalStatus + signal, signal, kPatienceAfterSignal);
    }
  }

  void stop(int status, int signal, Clock::duration patience) {
    status_ = status;
    deadline_ = Clock::now() + patience;
    send_to_all(signal);
    send_to_all(SIGCONT);
  }

  void send_to_all(int signal) const {
    for (const Process& rank : ranks_) rank.send(signal);
  }

  detail::SignalInbox signals_{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGUSR1, SIGUSR2};
  detail::ReportInbox reports_;
  ReservedPort port_;
  std::list<Process> ranks_;
  int status_ = 0;
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace

int launch(int ranks, const std::vector<std::string>& command) {
  if (ranks < 1 || ranks > kMostRanks) {
    throw UsageError("cannot launch {} ranks: one host takes from 1 to {}", ranks, kMostRanks);
  }
  if (command.empty() || command[0].empty()) throw UsageError("there is no program to launch");
  std::fflush(nullptr);
  return Job(ranks, command).supervise();
}

bool launched() { return is_set("RANK") || is_set("WORLD_SIZE"); }

int report_failure(const std::exception& error) {
  // LibTorch's errors end in a stack dump.
  std::string message = error.what();
  message = message.substr(0, message.find("\nException raised from"));
  const int status = dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  // The launcher answers a report by stopping every rank, this one included.
  std::fflush(nullptr);
  if (!detail::send_report(status, message)) print_failure(message);
  return status;
}

}  // namespace braid
