#include <braid/train/stop_signal.h>

#include <atomic>
#include <csignal>

namespace braid::train {
namespace {

std::atomic<bool> stop_signal_came = false;

}  // namespace

void catch_stop_signals() {
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) {
    struct sigaction action{};
    action.sa_handler = [](int) { stop_signal_came = true; };
    action.sa_flags = static_cast<int>(SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
    sigaction(signal, &action, nullptr);
  }
}

bool asked_to_stop() { return stop_signal_came; }

}  // namespace braid::train
