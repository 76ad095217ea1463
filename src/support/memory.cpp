#include "support/memory.h"

#include "support/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <utility>

namespace braid::detail {
namespace {

/// The number after the word `label` in one of the kernel's files; 0 if there is none.
double number_after(const std::filesystem::path& path, std::string_view label) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != label) continue;
  double number = 0;
  file >> number;
  return number;
}

}  // namespace

double resident_bytes() { return 1024 * number_after("/proc/self/status", "VmRSS:"); }

// Not from getrusage, whose peak may be that of the process that started this one.
double peak_resident_bytes() { return 1024 * number_after("/proc/self/status", "VmHWM:"); }

double available_bytes() {
  double bytes = 1024 * number_after("/proc/meminfo", "MemAvailable:");
  for (const std::filesystem::path& level : own_cgroups("memory")) {
    double limit = 0;
    if (!(std::ifstream(level / "memory.max") >> limit)) std::ifstream(level / "memory.limit_in_bytes") >> limit;
    const double taken = number_after(level / "memory.stat", "anon") + number_after(level / "memory.stat", "total_rss");
    if (limit > 0) bytes = std::min(bytes, std::max(limit - taken, 0.0));
  }
  return bytes;
}

double OomWatch::kills() { return number_after("/proc/vmstat", "oom_kill"); }

bool OomWatch::look() {
  const auto now = std::chrono::steady_clock::now();
  if (const double count = kills(); std::exchange(seen_, count) < count) recent_until_ = now + std::chrono::seconds(3);
  return now < recent_until_;
}

}  // namespace braid::detail
