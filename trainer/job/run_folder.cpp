#include "job/run_folder.h"

#include <braid/error.h>

#include <sys/file.h>
#include <sys/stat.h>

namespace braid::train {

namespace fs = std::filesystem;

namespace {

constexpr const char* kLockFile = ".braid-lock";

/// Whether `path`, which may be relative to the open `folder`, names the open `file`.
bool is_named(const detail::Descriptor& file, const fs::path& path, int folder = AT_FDCWD) {
  struct stat held{};
  struct stat there{};
  return fstat(file.get(), &held) == 0 && fstatat(folder, path.c_str(), &there, 0) == 0 &&
         held.st_dev == there.st_dev && held.st_ino == there.st_ino;
}

/// Some network file systems have no locks, which is no reason to refuse them.
void lock_or_refuse(const detail::Descriptor& file, const fs::path& folder) {
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw UsageError("another job is running in '{}'; wait for it, or set another job.output", folder.string());
}

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  for (fs::path folder = absolute(path_); !exists(folder, error) && !error; folder = folder.parent_path()) {
    created_.push_back(folder);
  }
  // The last holder may remove an empty folder between the opening and the locking.
  while (!is_at(path_)) open_and_lock();
  lock_for_other_hosts();
}

RunFolder::~RunFolder() {
  if (is_named(lock_file_, kLockFile, lock_.get())) unlinkat(lock_.get(), kLockFile, 0);
  lock_file_ = detail::Descriptor();
  if (!is_at(path_)) return;
  for (const fs::path& folder : created_) rmdir(folder.c_str());
}

void RunFolder::open_and_lock() {
  const auto refuse = [](const fs::path& folder, const std::string& reason) {
    throw UsageError("job.output must be a folder that can be written, but '{}' is not: {}", folder.string(), reason);
  };
  std::error_code error;
  if (create_directories(path_, error); error) refuse(path_, error.message());
  lock_ = detail::Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_ || access(path_.c_str(), W_OK) != 0) refuse(path_, detail::system_reason());
  // Found now, and not at the first save.
  if (const fs::path checkpoints = path_ / kCheckpointsFolder;
      exists(symlink_status(checkpoints, error)) && access((checkpoints / ".").c_str(), W_OK) != 0) {
    refuse(checkpoints, detail::system_reason());
  }
  lock_or_refuse(lock_, path_);
}

// On NFS, a lock on a folder holds only on its own host. One on a file that is open for writing holds on all.
void RunFolder::lock_for_other_hosts() {
  // The last holder may remove the file between the opening and the locking.
  while (!is_named(lock_file_, kLockFile, lock_.get())) {
    lock_file_ = detail::Descriptor(openat(lock_.get(), kLockFile, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (!lock_file_) {
      throw UsageError("cannot lock job.output through '{}': {}. If no job is running there, remove that file",
                       (path_ / kLockFile).string(), detail::system_reason());
    }
    lock_or_refuse(lock_file_, path_);
  }
}

bool RunFolder::is_at(const fs::path& path) const { return is_named(lock_, path); }

void RunFolder::check_in_place() const {
  if (is_at(path_)) return;
  throw UsageError("job.output '{}' was moved to '{}' while the job ran", path_.string(), location().string());
}

fs::path RunFolder::location() const {
  if (is_at(path_)) return path_;
  std::error_code unknown;
  fs::path moved = fs::read_symlink(fmt::format("/proc/self/fd/{}", lock_.get()), unknown);
  if (is_at(moved)) return moved;
  throw UsageError("job.output '{}' was removed while the job ran, and the job writes into no other folder",
                   path_.string());
}

}  // namespace braid::train
