#include "support/signals.h"

#include "launch/signals.h"

#include <atomic>

namespace braid::detail {
namespace {

std::atomic<int> inbox_writer = -1;

void post_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (signal == SIGINT && is_interrupt_echo(*info)) return;
  const int saved = errno;
  [[maybe_unused]] const auto written = write(inbox_writer, &signal, sizeof signal);
  errno = saved;
}

}  // namespace

SignalInbox::SignalInbox() : pipe_(O_NONBLOCK) {
  inbox_writer = pipe_.writer.get();
  std::vector<int> signals = stop_signals();
  signals.insert(signals.end(), {SIGTSTP, SIGCHLD});
  for (const int signal : signals) {
    sigaction(signal, nullptr, &earlier_[signal]);
    if (earlier_[signal].sa_handler != SIG_IGN || signal == SIGCHLD) handle_signal(signal, post_signal);
  }
}

std::optional<int> SignalInbox::take() const {
  int signal = 0;
  return read(descriptor(), &signal, sizeof signal) == sizeof signal ? std::optional(signal) : std::nullopt;
}

void SignalInbox::restore() const {
  for (const auto& [signal, action] : earlier_) sigaction(signal, &action, nullptr);
}

}  // namespace braid::detail
