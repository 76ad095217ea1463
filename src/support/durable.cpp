#include "support/durable.h"

#include <sys/stat.h>

#include <cstdio>

namespace braid::detail {

DurableFile::DurableFile(std::filesystem::path path, mode_t mode)
    : path_(std::move(path)), file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode)) {
  check(static_cast<bool>(file_));
}

void DurableFile::check(bool succeeded) const {
  if (!succeeded) throw Error("cannot write '{}': {}", path_.string(), system_reason());
}

void DurableFile::append(std::string_view bytes) {
  overwrite(size_, bytes);
  size_ += std::ssize(bytes);
  // So that the disk works meanwhile, and `finish` has little left to wait for.
  constexpr int64_t kWorthWriting = 8 << 20;
  if (size_ - handed_to_disk_ < kWorthWriting) return;
  sync_file_range(file_.get(), handed_to_disk_, size_ - handed_to_disk_, SYNC_FILE_RANGE_WRITE);
  handed_to_disk_ = size_;
}

void DurableFile::overwrite(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check(written > 0);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void DurableFile::finish() { check(fsync(file_.get()) == 0 && close(file_.release()) == 0); }

void flush_to_disk(const std::filesystem::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Some file systems cannot flush a folder, and say so with EINVAL.
  if (!file || (fsync(file.get()) != 0 && errno != EINVAL)) {
    throw Error("cannot flush '{}' to the disk: {}", path.string(), system_reason());
  }
}

void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) {
    throw Error("cannot rename '{}' to '{}': {}", from.string(), to.string(), system_reason());
  }
  flush_to_disk(std::filesystem::absolute(to).parent_path());
}

void replace_file(const std::filesystem::path& path, std::string_view bytes) {
  const std::filesystem::path partial = partial_name(path);
  struct stat old{};
  const mode_t mode = stat(path.c_str(), &old) == 0 ? old.st_mode & 0666 : 0666;
  unlink(partial.c_str());  // One that a crash has left would keep its own mode.
  try {
    DurableFile file(partial, mode);
    file.append(bytes);
    file.finish();
    rename_durably(partial, path);
  } catch (const Error&) {
    unlink(partial.c_str());
    throw;
  }
}

std::filesystem::path partial_name(const std::filesystem::path& path) {
  return path.parent_path() / ("." + path.filename().string() + ".partial");
}

}  // namespace braid::detail
