#pragma once

#include "config/config.h"
#include "support/descriptor.h"

#include <filesystem>
#include <vector>

namespace braid::train {

inline constexpr const char* kTokensFolder = "tokens";
inline constexpr const char* kCacheFile = ".braid-cache.json";

/// The folder `job.output`, which one job holds at a time. Only its holder writes there.
class RunFolder {
 public:
  /// Creates the folder if need be, and adds only a lock file to it. Throws a UsageError if it cannot be written, or if
  /// a live job on any host holds it.
  explicit RunFolder(std::filesystem::path path);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Removes the lock file, and the folders that the constructor created, if nothing has been put in them.
  ~RunFolder();

  const std::filesystem::path& path() const { return path_; }
  /// Throws a UsageError, which no restart follows, if the held folder has been moved away from `path` or removed.
  void check_in_place() const;
  /// Where the held folder is now. Throws a UsageError if it has been removed.
  std::filesystem::path location() const;

 private:
  void open_and_lock();
  void lock_for_other_hosts();
  bool is_at(const std::filesystem::path& path) const;

  std::filesystem::path path_;
  std::vector<std::filesystem::path> created_;  // Innermost first.
  detail::Descriptor lock_;                     // The folder itself.
  detail::Descriptor lock_file_;
};

}  // namespace braid::train
