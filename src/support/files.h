#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace braid::detail {

/// The bytes of a file. Throws a UsageError that names the file if it cannot be read, or is over `most_mib` MiB.
std::string read_file(const std::filesystem::path& path, size_t most_mib = 1024);

/// The text of a file as editors save it: UTF-8, or UTF-16 with a byte-order mark. Returns UTF-8 without the mark,
/// with "\n" line ends.
std::string read_text(const std::filesystem::path& path, size_t most_mib = 1024);

/// Creates or replaces a file. Throws a UsageError if it cannot be opened, and an Error if writing fails.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace braid::detail
