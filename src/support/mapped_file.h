#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

namespace braid::detail {

/// A file's bytes, read-only, which are read from disk only where they are touched.
class MappedFile {
 public:
  /// Throws a UsageError that names the file if it is not a regular file that can be read.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return {data_, size_}; }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace braid::detail
