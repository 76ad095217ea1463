#include "data/stamped_file.h"

#include "support/checksum.h"

#include <algorithm>

namespace braid::data {
namespace {

// Without O_NONBLOCK, a named pipe in the file's place would hang the job.
detail::Descriptor open_to_read(const std::filesystem::path& path) {
  return detail::Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

/// A number that changes with a chmod, a chown, or a link that is made or removed.
uint64_t status_of(const struct stat& file) {
  return (((uint64_t{file.st_uid} << 32) | file.st_gid) * 0x9E3779B97F4A7C15) ^ (file.st_nlink << 16) ^ file.st_mode;
}

}  // namespace

StampedFile::StampedFile(std::filesystem::path path, int64_t sampled_bytes)
    : path_(std::move(path)),
      stamp_(detail::FileStamp::of(path_)),
      sampled_bytes_(std::min(sampled_bytes, stamp_.size)),
      accepted_change_ns_(stamp_.changed_ns) {
  if (!is_regular_file(path_)) throw UsageError("cannot read '{}': it is not a regular file", path_.string());
  const detail::Descriptor descriptor = open_to_read(path_);
  if (!descriptor) throw UsageError("cannot read '{}': {}", path_.string(), detail::system_reason());
  samples_ = checksum_of_samples(descriptor.get());
  if (struct stat status{}; fstat(descriptor.get(), &status) == 0) accepted_status_ = status_of(status);
}

// Returns false if the file ends before `buffer` has `count` bytes.
bool StampedFile::fill(int descriptor, int64_t offset, int64_t count, std::string& buffer) const {
  buffer.resize(count);
  for (int64_t done = 0; done < count;) {
    const ssize_t got = pread(descriptor, buffer.data() + done, count - done, offset + done);
    if (got == 0) return false;
    if (got < 0 && errno != EINTR) throw Error("cannot read '{}': {}", path_.string(), detail::system_reason());
    done += std::max<ssize_t>(got, 0);
  }
  return true;
}

std::string StampedFile::checksum_of_samples(int descriptor) const {
  const int64_t count = (sampled_bytes_ + 2) / 3;
  detail::Checksum checksum;
  std::string buffer;
  for (const int64_t offset : {int64_t{0}, (size() - count) / 2, size() - count}) {
    if (!fill(descriptor, offset, count, buffer)) report_change("truncated");
    checksum.add(buffer);
  }
  return checksum.text();
}

void StampedFile::check_unchanged(int descriptor) const {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) throw Error("cannot read '{}': {}", path_.string(), detail::system_reason());
  const detail::FileStamp now(status);
  if (now.inode != stamp_.inode) report_change("replaced");
  if (now.size < stamp_.size) report_change("truncated");
  if (now.size != stamp_.size || now.modified_ns != stamp_.modified_ns) report_change("overwritten or touched");
  if (now.changed_ns == accepted_change_ns_) return;
  if (checksum_of_samples(descriptor) != samples_) report_change("overwritten");
  if (sampled_bytes_ < size() && status_of(status) == accepted_status_) report_change("overwritten or touched");
  accepted_change_ns_ = now.changed_ns;
  accepted_status_ = status_of(status);
}

void StampedFile::report_change(std::string_view change) const {
  throw Error("'{}' was {} while the job was reading it; start the job again once the data is as it was",
              path_.string(), change);
}

StampedFile::Reader::Reader(const StampedFile& file) : file_(file), descriptor_(open_to_read(file.path_)) {
  if (descriptor_) return;
  if (errno == ENOENT) file.report_change("removed");
  throw Error("cannot read '{}': {}", file.path_.string(), detail::system_reason());
}

// The check comes after the reading, because a write changes the stamp before it changes the bytes.
std::string_view StampedFile::Reader::read(int64_t offset, int64_t count) {
  count = std::max<int64_t>(0, std::min(count, file_.size() - offset));
  const bool whole = file_.fill(descriptor_.get(), offset, count, buffer_);
  file_.check_unchanged(descriptor_.get());
  if (!whole) file_.report_change("truncated");
  return buffer_;
}

}  // namespace braid::data
