#pragma once

#include <filesystem>
#include <string>

namespace braid::detail {

/// `path` with a leading `~` or `~user` replaced by that home folder, as a shell does. Without such a user, a file's
/// name such as `~draft.txt` stays as it is, and a path through a folder that does not exist throws a UsageError.
std::filesystem::path expand_home(const std::string& path);

}  // namespace braid::detail
