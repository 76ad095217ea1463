#include "support/running_clock.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace braid::detail {

RunningClock::time_point RunningClock::now() {
  static std::mutex mutex;
  static std::chrono::steady_clock::time_point last_reading;
  static time_point time;
  const std::scoped_lock lock(mutex);
  const auto reading = std::chrono::steady_clock::now();
  return time += std::min<duration>(reading - std::exchange(last_reading, reading), kLongestTick);
}

}  // namespace braid::detail
