#pragma once

#include <filesystem>

namespace braid::detail {

/// How many cores this process can keep busy: those of its affinity mask, or its cgroup's CPU quota if that is less.
int usable_cores();

/// The tightest CPU quota, in whole cores and at least 1, of the cgroup `group` and its ancestors in the hierarchy
/// mounted at `root`, in version 1 or 2. INT_MAX if there is none.
int core_quota(const std::filesystem::path& root, const std::filesystem::path& group);

}  // namespace braid::detail
