#include <braid/launch/signals.h>

#include <atomic>

namespace braid::detail {
namespace {

std::atomic<int> inbox_writer = -1;

void post_signal(int signal) {
  const int saved = errno;
  [[maybe_unused]] const auto written = write(inbox_writer, &signal, sizeof signal);
  errno = saved;
}

}  // namespace

SignalInbox::SignalInbox(std::initializer_list<int> signals) : pipe_(O_NONBLOCK) {
  inbox_writer = pipe_.writer.get();
  struct sigaction action{};
  action.sa_handler = post_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGCHLD, &action, &earlier_[SIGCHLD]);
  for (const int signal : signals) {
    sigaction(signal, nullptr, &earlier_[signal]);
    if (earlier_[signal].sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);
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
