#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

/// The files that a listing leaves out, by reason.
class Skipped {
 public:
  /// `reason` completes "skipped FILE, which is …".
  void add(std::string_view reason, const std::filesystem::path& file);
  /// A line for each reason, which names the first few dozen files and counts the others.
  std::vector<std::string> notices() const;

 private:
  std::map<std::string, std::vector<std::string>> names_;
};

using PathTest = std::function<bool(const std::filesystem::path&)>;

/// The regular files below `folder`, in order of name. Symbolic links are followed. Hidden files and folders, and
/// whatever `is_output`, if that is set, go to `skipped`. Throws a UsageError that names a folder it cannot list.
std::vector<std::filesystem::path> files_below(const std::filesystem::path& folder, const PathTest& is_output,
                                               Skipped& skipped);

/// Whether `pattern` stands for `file`. `*`, `?` and `[]` stay within a name, and `**` is any number of folders.
bool matches_pattern(const std::filesystem::path& pattern, const std::filesystem::path& file);

/// As `files_below`, for the files that match `pattern`.
std::vector<std::filesystem::path> files_matching(const std::filesystem::path& pattern, const PathTest& is_output,
                                                  Skipped& skipped);

}  // namespace braid::data
