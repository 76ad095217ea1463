#include "support/slurm.h"

#include <braid/error.h>

#include "support/place.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <set>

namespace braid::detail {
namespace {

/// Cuts `text` at the commas that are outside of brackets.
std::vector<std::string_view> items_of(std::string_view text) {
  std::vector<std::string_view> items;
  while (!text.empty()) {
    size_t end = text.find_first_of("[,");
    while (end < text.size() && text[end] == '[') end = text.find_first_of("[,", text.find(']', end));
    items.push_back(text.substr(0, end));
    text.remove_prefix(end < text.size() ? end + 1 : text.size());
  }
  return items;
}

constexpr size_t kMostHosts = 1 << 17;
constexpr size_t kLongestHostName = 255;

/// The number that all of `text` is, or -1.
int64_t host_number(std::string_view text) {
  int64_t number = -1;
  const char* const begin = std::to_address(text.begin());
  return std::from_chars(begin, begin + text.size(), number).ptr == begin + text.size() ? number : -1;
}

/// Adds at least one name, or returns false.
bool expand_name(const std::string& done, std::string_view rest, std::vector<std::string>& names) {
  const size_t open = rest.find('[');
  const size_t close = rest.find(']', open);
  if (done.size() > kLongestHostName || names.size() == kMostHosts) return false;
  if (close == std::string_view::npos) return names.emplace_back(done + std::string(rest)).size() <= kLongestHostName;
  for (const std::string_view range : items_of(rest.substr(open + 1, close - open - 1))) {
    const std::string_view low = range.substr(0, range.find('-'));
    const int64_t first = host_number(low);
    const int64_t last = host_number(range.substr(range.find('-') + 1));
    if (first < 0 || last < first) return false;
    for (int64_t step = 0; step <= last - first; ++step) {
      const std::string start = fmt::format("{}{}{:0{}}", done, rest.substr(0, open), first + step, low.size());
      if (!expand_name(start, rest.substr(close + 1), names)) return false;
    }
  }
  return close > open + 1;
}

}  // namespace

std::vector<std::string> expand_slurm_hosts(std::string_view list) {
  std::vector<std::string> names;
  for (const std::string_view item : items_of(list)) {
    if (expand_name("", item, names)) continue;
    throw UsageError(
        "Slurm's list of hosts has '{:.300}', but must name at most {} hosts, as in node[03-07,12]; set MASTER_ADDR to "
        "the host of rank 0",
        item, kMostHosts);
  }
  return names;
}

std::vector<std::string> slurm_step_hosts() {
  std::vector<std::string> hosts = expand_slurm_hosts(variable("SLURM_STEP_NODELIST"));
  // The tasks of a heterogeneous job's step are numbered from the first component that the step runs on.
  for (int component = 0;; ++component) {
    std::string list = variable(fmt::format("SLURM_JOB_NODELIST_HET_GROUP_{}", component).c_str());
    if (list.empty()) list = variable(fmt::format("SLURM_JOB_NODELIST_PACK_GROUP_{}", component).c_str());
    if (list.empty()) return hosts;
    const std::vector<std::string> names = expand_slurm_hosts(list);
    const std::set<std::string> own(names.begin(), names.end());
    const auto others =
        std::ranges::stable_partition(hosts, [&](const std::string& host) { return own.contains(host); });
    if (others.begin() != hosts.begin()) return hosts;
  }
}

bool in_batch_script() { return variable("ENVIRONMENT") == "BATCH" && variable("SLURM_STEP_ID").empty(); }

// A step that is started from that shell inherits SLURM_PTY_PORT, but its tasks read no terminal.
bool in_slurm_shell() {
  if (variable("SLURM_PTY_PORT").empty() || variable("SLURM_PROCID") != "0") return false;
  const auto task = std::filesystem::path("/proc") / variable("SLURM_TASK_PID");
  std::error_code unknown;
  const std::string input = read_symlink(task / "fd/0", unknown);
  return input.empty() || (input.starts_with("/dev/pts/") && !equivalent(task / "exe", "/proc/self/exe", unknown));
}

}  // namespace braid::detail
