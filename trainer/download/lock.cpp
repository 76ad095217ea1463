#include "download/lock.h"

#include "download/environment.h"
#include "support/running_clock.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <thread>

namespace braid::download {
namespace {

/// Returns no descriptor if another process holds the lock.
detail::Descriptor try_lock(const std::filesystem::path& path) {
  // The members of a group may share a cache, and NFS locks only a file that is open for writing.
  constexpr mode_t kShared = 0664;
  detail::Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kShared));
  if (!file) {
    throw UsageError("cannot open '{}': {}; set HF_HUB_CACHE to a folder that can be written", path.string(),
                     detail::system_reason());
  }
  fchmod(file.get(), kShared);
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return detail::Descriptor();
  // The last holder may have removed the file between the opening and the locking.
  struct stat status{};
  return fstat(file.get(), &status) == 0 && status.st_nlink == 0 ? detail::Descriptor() : std::move(file);
}

/// A time that advances whenever a file in `folder` is written.
std::filesystem::file_time_type last_write_in(const std::filesystem::path& folder) {
  auto newest = std::filesystem::file_time_type::min();
  std::error_code renamed;
  for (const auto& entry : std::filesystem::directory_iterator(folder, renamed))
    newest = std::max(newest, entry.last_write_time(renamed));
  return newest;
}

}  // namespace

detail::Descriptor take_lock(const ModelCache& cache, const std::string& name,
                             const std::function<void()>& on_long_wait) {
  using Clock = detail::RunningClock;
  constexpr int kPollsInASecond = std::chrono::seconds(1) / Clock::kReadEvery;
  const Seconds patience = 30 * download_timeout();
  std::filesystem::file_time_type last_write;
  Clock::time_point last_progress = Clock::now();
  for (int64_t polls = 1;; ++polls) {
    if (detail::Descriptor lock = try_lock(cache.lock_file(name))) return lock;
    if (polls == kPollsInASecond) on_long_wait();
    if (polls % kPollsInASecond == 0) {
      const auto now = last_write_in(cache.blobs());
      if (std::exchange(last_write, now) != now) last_progress = Clock::now();
    }
    if (Clock::now() - last_progress > patience) {
      throw Error("another process holds '{}', but has downloaded nothing for {:.0f} s; resume or end that process",
                  cache.lock_file(name).string(), patience.count());
    }
    std::this_thread::sleep_for(Clock::kReadEvery);
  }
}

}  // namespace braid::download
