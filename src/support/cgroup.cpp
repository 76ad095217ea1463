#include "support/cgroup.h"

#include <fstream>

namespace braid::detail {

std::vector<std::filesystem::path> cgroup_levels(const std::filesystem::path& root,
                                                 const std::filesystem::path& group) {
  std::vector<std::filesystem::path> levels = {root};
  for (const auto& name : group.relative_path()) levels.push_back(levels.back() / name);
  return levels;
}

std::vector<std::filesystem::path> own_cgroups(const std::string& controller) {
  const std::filesystem::path root = "/sys/fs/cgroup";
  std::vector<std::filesystem::path> folders;
  // A line is "id:controllers:path". Version 2 names no controllers.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const auto levels = cgroup_levels(controllers.empty() ? root : root / controller, path);
    folders.insert(folders.end(), levels.begin(), levels.end());
  }
  return folders;
}

}  // namespace braid::detail
