#include "support/permissions.h"

#include "support/descriptor.h"

#include <sys/stat.h>
#include <sys/xattr.h>

#include <set>

namespace braid::detail {
namespace {

struct stat status_of(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0)
    throw UsageError("cannot read '{}': {}", path.string(), detail::system_reason());
  return status;
}

/// The permissions on `path` that every member of `group` has, and those that everybody else has, as a mode.
mode_t shared_permissions(const std::filesystem::path& path, gid_t group) {
  const struct stat status = status_of(path);
  // With an access control list, the group's bits are only an upper bound.
  const bool has_list = getxattr(path.c_str(), "system.posix_acl_access", nullptr, 0) > 0;
  if (status.st_gid == group && !has_list) return status.st_mode & (S_IRWXG | S_IRWXO);
  const mode_t everybody = status.st_mode & (status.st_mode >> 3) & S_IRWXO;
  return (everybody << 3) | everybody;
}

}  // namespace

mode_t narrowest_mode(const std::vector<std::filesystem::path>& sources, const std::filesystem::path& output) {
  const std::filesystem::path home = weakly_canonical(absolute(output).parent_path());
  const struct stat home_status = status_of(home);
  const gid_t group = (home_status.st_mode & S_ISGID) != 0 ? home_status.st_gid : getegid();
  std::set<std::filesystem::path> seen;
  for (std::filesystem::path folder = home; seen.insert(folder).second;) folder = folder.parent_path();

  mode_t mode = 0666;
  for (const std::filesystem::path& source : sources) {
    mode &= S_IRUSR | (status_of(source).st_mode & S_IWUSR) | shared_permissions(source, group);
    for (std::filesystem::path folder = canonical(source).parent_path(); seen.insert(folder).second;
         folder = folder.parent_path()) {
      const mode_t shared = shared_permissions(folder, group);
      if ((shared & S_IXGRP) == 0) mode &= ~S_IRWXG;
      if ((shared & S_IXOTH) == 0) mode &= ~S_IRWXO;
    }
  }
  return mode;
}

}  // namespace braid::detail
