#pragma once

#include <sys/types.h>

#include <filesystem>
#include <vector>

namespace braid::detail {

/// The widest mode for the new file `output` that gives nobody an access that they lack to one of `sources`. A source
/// is also protected by its group, by an access control list, and by those folders above it that are not above
/// `output`.
mode_t narrowest_mode(const std::vector<std::filesystem::path>& sources, const std::filesystem::path& output);

}  // namespace braid::detail
