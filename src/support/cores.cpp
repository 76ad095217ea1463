#include "support/cores.h"

#include "support/cgroup.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <thread>

namespace braid::detail {

int core_quota(const std::vector<std::filesystem::path>& cgroups) {
  double cores = INT_MAX;
  for (const std::filesystem::path& level : cgroups) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(level / "cpu.max") >> quota >> period)) {
      std::ifstream(level / "cpu.cfs_quota_us") >> quota;
      std::ifstream(level / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return std::max(1, static_cast<int>(cores));
}

int usable_cores() {
  cpu_set_t mask;
  const int cores = sched_getaffinity(0, sizeof mask, &mask) == 0
                        ? CPU_COUNT(&mask)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cores, 1, core_quota(own_cgroups("cpu")));
}

}  // namespace braid::detail
