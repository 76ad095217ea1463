#pragma once

#include <filesystem>
#include <string>

namespace braid::detail {

/// `path` with a leading `~` or `~user` replaced by that home folder, as a shell does. A user who does not exist leaves
/// the path as it is.
std::filesystem::path expand_home(const std::string& path);

}  // namespace braid::detail
