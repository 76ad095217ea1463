#pragma once

#include <filesystem>
#include <string>

namespace braid::detail {

/// `path` with a leading `~` or `~user` replaced by that home folder, as a shell does. If there is no such user, and
/// no file or folder of that name either, it throws a UsageError.
std::filesystem::path expand_home(const std::string& path);

}  // namespace braid::detail
