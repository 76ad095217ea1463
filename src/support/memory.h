#pragma once

#include <chrono>
#include <cstdint>

namespace braid::detail {

/// The bytes of this process that are in memory, and the most that have been.
double resident_bytes();
double peak_resident_bytes();

/// The bytes that new processes could take without swapping: the host's, or what the cgroup's limit leaves if less.
double available_bytes();

/// Notices when the kernel kills a process of this host for want of memory.
class OomWatch {
 public:
  /// Call it every second or so. Says whether there has been such a kill in the last few.
  bool look();

 private:
  static double kills();

  double seen_ = kills();
  std::chrono::steady_clock::time_point recent_until_;
};

}  // namespace braid::detail
