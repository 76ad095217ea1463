#include "run/stop_signal.h"

#include "support/signals.h"
#include "support/unfinished.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <string_view>

namespace braid::train {
namespace {

std::atomic<bool> ctrl_c_came = false;

void write_from_handler(std::string_view line) {
  const int saved = errno;
  [[maybe_unused]] const auto written = write(STDERR_FILENO, line.data(), line.size());
  errno = saved;
}

void on_stop_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (!detail::stop_signal_came.exchange(true) && signal == SIGXCPU) {
    write_from_handler("braid: stopping after this step, because the limit on CPU time (ulimit -t) is near\n");
  }
  if (signal != SIGINT || detail::is_interrupt_echo(*info)) return;
  if (ctrl_c_came.exchange(true)) detail::Unfinished::remove_all_and_end(signal);
  // Only a rank that has the terminal itself answers. Under a launcher, all of its ranks would.
  if (info->si_code == SI_KERNEL) write_from_handler("braid: stopping after this step; Ctrl-C again stops at once\n");
}

/// The kernel sends SIGXCPU at the soft limit on CPU time and SIGKILL at the hard one, and `ulimit -t` sets both alike.
void leave_cpu_time_to_save() {
  rlimit limit{};
  if (getrlimit(RLIMIT_CPU, &limit) != 0 || limit.rlim_max == RLIM_INFINITY) return;
  limit.rlim_cur = std::min(limit.rlim_cur, limit.rlim_max * 9 / 10);
  setrlimit(RLIMIT_CPU, &limit);
}

}  // namespace

void catch_stop_signals() {
  for (const int signal : detail::stop_signals()) detail::handle_signal(signal, on_stop_signal);
  leave_cpu_time_to_save();
}

bool asked_to_stop() { return detail::stop_signal_came; }

}  // namespace braid::train
