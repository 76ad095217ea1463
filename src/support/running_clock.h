#pragma once

#include <chrono>

namespace braid::detail {

/// The clock of all timeouts. It stands still while Ctrl-Z, SIGSTOP or a frozen cgroup has this process suspended.
///
/// No signal announces every suspension, so the clock counts at most `kLongestTick` between one reading, by any thread,
/// and the next. A thread that waits for a deadline therefore reads the clock at least once in each `kReadEvery`.
struct RunningClock {
  using duration = std::chrono::steady_clock::duration;
  using time_point = std::chrono::time_point<RunningClock, duration>;

  static constexpr std::chrono::milliseconds kReadEvery{100};
  static constexpr std::chrono::milliseconds kLongestTick{250};

  static time_point now();
};

}  // namespace braid::detail
