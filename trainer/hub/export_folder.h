#pragma once

#include "support/unfinished.h"

#include <sys/types.h>

#include <filesystem>
#include <forward_list>
#include <string_view>
#include <vector>

namespace braid::train {

/// A new or empty folder that is being filled. Unless `keep` is called, all that it has made is removed again, also
/// when a signal ends the process. It never replaces a file. Each call throws an Error that names the file if it fails.
class ExportFolder {
 public:
  /// Throws a UsageError unless `path` is an empty folder or does not exist.
  static void check_is_free(const std::filesystem::path& path);

  /// Makes `path` and its parents if they are missing. What it makes gives nobody access that one of the files in
  /// `sources` denies them.
  ExportFolder(std::filesystem::path path, const std::vector<std::filesystem::path>& sources);

  /// Makes an empty file for the caller to write, and returns its path. `name` may lie in a folder.
  std::filesystem::path create(const std::filesystem::path& name);
  /// Makes a file that appears with all of its bytes or with none.
  void write(const std::filesystem::path& name, std::string_view bytes);
  /// Gives a file that has been written its name and its permissions for good.
  void publish(const std::filesystem::path& written, const std::filesystem::path& name);

  void keep();

 private:
  void make_folder(const std::filesystem::path& folder);

  std::filesystem::path path_;
  mode_t file_mode_ = 0;
  std::forward_list<detail::Unfinished> made_;  // Newest first, so a folder is removed after its files.
};

}  // namespace braid::train
