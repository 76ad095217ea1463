#include "support/signals.h"

#include <atomic>

namespace braid::detail {

const std::vector<int>& stop_signals() {
  static const std::vector<int> signals = [] {
    std::vector<int> found = {SIGHUP,    SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM,  SIGXCPU,
                              SIGVTALRM, SIGPROF, SIGIO,   SIGPWR,  SIGSTKFLT};
    for (int signal = SIGRTMIN; signal <= SIGRTMAX; ++signal) found.push_back(signal);
    std::erase_if(found, [](int signal) {
      struct sigaction action{};
      return sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL;
    });
    found.insert(found.end(), {SIGINT, SIGTERM});
    return found;
  }();
  return signals;
}

void handle_signal(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigaction(signal, &action, nullptr);
}

void accept_ctrl_c() {
  struct sigaction action{};
  if (sigaction(SIGINT, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) std::signal(SIGINT, SIG_DFL);
}

bool is_interrupt_echo(const siginfo_t& interrupt) {
  constexpr std::chrono::milliseconds kRelayTime{1000};
  static std::atomic<std::chrono::steady_clock::time_point> first_time;
  static std::atomic<pid_t> first_sender;  // 0 for the terminal.
  const auto now = std::chrono::steady_clock::now();
  if (now - first_time.load() < (interrupt.si_pid == first_sender ? kInterruptEchoTime : kRelayTime)) return true;
  first_time = now;
  first_sender = interrupt.si_pid;
  return false;
}

}  // namespace braid::detail
