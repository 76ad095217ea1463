#pragma once

#include "support/descriptor.h"
#include "support/stamp.h"

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace braid::data {

/// A file that is read in pieces, for as long as a job runs, and that has to stay as it was when this object was made.
/// The file is open only while it is being read. Any thread may read.
///
/// A file has changed if its inode, size or time of modification has. If only its time of status change has moved, the
/// cause is a chmod, a chown or a link, or else a write whose time was then set back. The file then counts as unchanged
/// only if a checksum of `sampled_bytes` from its start, middle and end still holds, and if either that checksum covers
/// all of it or its mode, owner or number of links has changed too.
class StampedFile {
 public:
  /// Throws a UsageError that names the file if it is not a regular file that can be read.
  explicit StampedFile(std::filesystem::path path, int64_t sampled_bytes = 0);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return stamp_.size; }

  /// Holds the file open for several reads. Each call throws an Error that names the file if it has changed.
  class Reader {
   public:
    explicit Reader(const StampedFile& file);

    /// The `count` bytes from `offset` on, or fewer at the end of the file. They are valid until the next call.
    std::string_view read(int64_t offset, int64_t count);

   private:
    const StampedFile& file_;
    detail::Descriptor descriptor_;
    std::string buffer_;
  };

  /// One `Reader::read`.
  std::string read(int64_t offset, int64_t count) const { return std::string(Reader(*this).read(offset, count)); }

 private:
  bool fill(int descriptor, int64_t offset, int64_t count, std::string& buffer) const;
  std::string checksum_of_samples(int descriptor) const;
  void check_unchanged(int descriptor) const;
  [[noreturn]] void report_change(std::string_view change) const;

  std::filesystem::path path_;
  detail::FileStamp stamp_;
  int64_t sampled_bytes_;
  std::string samples_;
  mutable std::atomic<int64_t> accepted_change_ns_;
  mutable std::atomic<uint64_t> accepted_status_ = 0;
};

}  // namespace braid::data
