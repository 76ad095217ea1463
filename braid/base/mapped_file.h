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

  /// Takes the pages around `part` of `bytes()` out of this process's resident memory. They stay readable.
  void release(std::string_view part) const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace braid::detail
