#pragma once

#include "support/descriptor.h"

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace braid::detail {

/// A new file, which is on the disk once `finish` returns. Each call throws an Error that names the file if it fails.
class DurableFile {
 public:
  /// The file has `mode`, less the umask, from its creation on.
  explicit DurableFile(std::filesystem::path path, mode_t mode = 0666);

  void append(std::string_view bytes);
  /// Replaces bytes that were appended.
  void overwrite(int64_t offset, std::string_view bytes);
  int64_t size() const { return size_; }
  void finish();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  Descriptor file_;
  int64_t size_ = 0;
  int64_t handed_to_disk_ = 0;
};

/// Waits until a file, or the entries of a folder, are on the disk.
void flush_to_disk(const std::filesystem::path& path);

/// Renames a file or a folder, and waits until that is on the disk.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);

/// Creates or replaces a file so that a crash leaves either the old one or the new. The new file's mode is no wider
/// than the old one's. A failure leaves no partial file.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

/// A hidden name beside `path`, under which it can be made before it is renamed.
std::filesystem::path partial_name(const std::filesystem::path& path);

}  // namespace braid::detail
