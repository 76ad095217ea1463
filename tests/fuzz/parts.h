#pragma once

// A target that reads several files, or several variables, gets them in one input. Each part is a line "==> NAME", and
// then its bytes, up to the line end before the next such line.

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace braid::fuzz {

using Parts = std::map<std::string, std::string>;

std::string join_parts(const Parts& parts);

/// Leaves out each part whose name, as a path, might lead out of a folder or might not be writable.
Parts split_parts(std::string_view input);

/// Empties this process's scratch folder, writes a file there for each part, and returns the folder.
const std::filesystem::path& write_parts(const Parts& parts);

}  // namespace braid::fuzz
