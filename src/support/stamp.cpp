#include "support/stamp.h"

#include "support/descriptor.h"

#include <chrono>
#include <thread>

namespace braid::detail {
namespace {

constexpr int64_t kNanoseconds = 1'000'000'000;

int64_t nanoseconds_of(const timespec& time) { return (time.tv_sec * kNanoseconds) + time.tv_nsec; }

}  // namespace

FileStamp::FileStamp(const struct stat& status)
    : inode(status.st_ino),
      size(status.st_size),
      modified_ns(nanoseconds_of(status.st_mtim)),
      changed_ns(nanoseconds_of(status.st_ctim)) {}

FileStamp FileStamp::of(const std::filesystem::path& path) {
  using namespace std::chrono_literals;
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) throw UsageError("cannot read '{}': {}", path.string(), system_reason());
  const FileStamp stamp(status);
  // Linux's clock for files ticks every few milliseconds. Some file systems keep only whole seconds, or even ones.
  const std::chrono::nanoseconds tick = stamp.changed_ns % kNanoseconds == 0 ? 2000ms : 20ms;
  const auto age = std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(stamp.changed_ns);
  if (age >= 0ns && age < tick) std::this_thread::sleep_for(tick - age);
  return stamp;
}

}  // namespace braid::detail
