#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace braid::detail {

/// The folder of the cgroup `group` in the hierarchy mounted at `root`, and those of its ancestors.
std::vector<std::filesystem::path> cgroup_levels(const std::filesystem::path& root, const std::filesystem::path& group);

/// The folders whose limits of that `controller` bind this process, in version 1 or 2.
std::vector<std::filesystem::path> own_cgroups(const std::string& controller);

}  // namespace braid::detail
