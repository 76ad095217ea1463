#include <braid/base/cores.h>

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <string>
#include <thread>

namespace braid::detail {

int core_quota(const std::filesystem::path& root, const std::filesystem::path& group) {
  double cores = INT_MAX;
  for (auto level = group.relative_path();; level = level.parent_path()) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(root / level / "cpu.max") >> quota >> period)) {
      std::ifstream(root / level / "cpu.cfs_quota_us") >> quota;
      std::ifstream(root / level / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
    if (level.empty()) return std::max(1, static_cast<int>(cores));
  }
}

int usable_cores() {
  cpu_set_t mask;
  int cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                            : static_cast<int>(std::thread::hardware_concurrency());
  // A line is "id:controllers:path". Version 2 names no controllers.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (controllers.empty()) cores = std::min(cores, core_quota("/sys/fs/cgroup", path));
    if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      cores = std::min(cores, core_quota("/sys/fs/cgroup/cpu", path));
    }
  }
  return std::max(1, cores);
}

}  // namespace braid::detail
