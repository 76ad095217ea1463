#pragma once

#include <filesystem>
#include <vector>

namespace braid::detail {

/// How many cores this process can keep busy: those of its affinity mask, or its cgroup's CPU quota if that is less.
int usable_cores();

/// The tightest CPU quota among the folders of some cgroups, in whole cores and at least 1. INT_MAX if there is none.
int core_quota(const std::vector<std::filesystem::path>& cgroups);

}  // namespace braid::detail
