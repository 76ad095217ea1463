#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>

namespace braid::detail {

/// What the file system notes about a file's contents. Every write changes the stamp: a program can set a file's time
/// of modification back, but not its time of status change. Hosts that share the file see the same stamp.
struct FileStamp {
  explicit FileStamp(const struct stat& status);
  /// Follows symbolic links. If the file was written within the last tick of its file system's clock, this call waits
  /// for the next tick, so that a later write cannot have the same stamp. Throws a UsageError that names the file.
  static FileStamp of(const std::filesystem::path& path);

  bool operator==(const FileStamp&) const = default;

  uint64_t inode;
  int64_t size;
  int64_t modified_ns;
  int64_t changed_ns;
};

}  // namespace braid::detail
