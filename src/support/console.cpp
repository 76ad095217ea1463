#include "support/console.h"

#include "support/descriptor.h"

#include <poll.h>

#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <thread>

namespace braid::detail {
namespace {

std::atomic<int> output_errno = 0;
std::atomic<bool> output_is_log = false;

/// The bytes of the character that `text` begins with. 0 if that is not UTF-8, or would steer the terminal.
size_t printable_length(std::string_view text) {
  constexpr std::array<uint32_t, 5> kLeastCode = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return (lead >= ' ' && lead != 0x7F) || lead == '\n' || lead == '\t' ? 1 : 0;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = (code << 6) | (byte & 0x3F);
  }
  const auto within = [code](uint32_t first, uint32_t last) { return code >= first && code <= last; };
  const bool valid = within(kLeastCode.at(length), 0x10FFFF) && !within(0xD800, 0xDFFF);
  // The second range of control characters, and the marks that break or reverse a line.
  const bool steers = within(0x80, 0x9F) || within(0x2028, 0x202E) || within(0x2066, 0x2069);
  return valid && !steers ? length : 0;
}

/// Returns the `errno` of a failure, or 0.
int write_whole(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    if (const ssize_t written = write(descriptor, bytes.data(), bytes.size()); written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      // Another program has made the descriptor that it shares with this one non-blocking.
      pollfd room{descriptor, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

void write_output_now(std::string_view bytes) {
  if (const int code = write_whole(STDOUT_FILENO, bytes)) output_errno = code;
}

/// Output that a thread writes, so that only that thread waits for the reader.
class Backlog {
 public:
  static Backlog& of_process() {
    static auto* const backlog = new Backlog();  // Its thread may outlive any destructor.
    return *backlog;
  }

  /// Returns when the bytes are written, which keeps them in order with notices, or else when the reader is behind.
  void add(std::string_view bytes) {
    std::unique_lock lock(mutex_);
    bytes_ += bytes;
    if (std::exchange(writing_, true)) return;
    try {
      std::thread(&Backlog::write_all, this).detach();
    } catch (const std::system_error&) {
      lock.unlock();
      return write_all();
    }
    idle_.wait_for(lock, std::chrono::milliseconds(200), [this] { return !writing_; });
  }

  void wait() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [this] { return !writing_; });
  }

 private:
  void write_all() {
    std::unique_lock lock(mutex_);
    while (!bytes_.empty()) {
      const std::string bytes = std::exchange(bytes_, {});
      lock.unlock();
      write_output_now(bytes);
      lock.lock();
    }
    writing_ = false;
    idle_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable idle_;
  std::string bytes_;
  bool writing_ = false;
};

/// Whether standard output is not open for writing, as after `>&-`.
bool output_is_closed() {
  const int flags = fcntl(STDOUT_FILENO, F_GETFL);
  return flags < 0 || (flags & O_ACCMODE) == O_RDONLY;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    result += length > 0 ? text.substr(0, length) : fmt::format("\\x{:02x}", static_cast<uint8_t>(text.front()));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

void write_output(std::string_view bytes) {
  if (std::fflush(stdout) != 0) output_errno = errno;
  output_is_log ? Backlog::of_process().add(bytes) : write_output_now(bytes);
}

void write_notice(std::string_view message) {
  write_whole(STDERR_FILENO, fmt::format("braid: {}\n", printable(message)));
}

void treat_output_as_log() { output_is_log = true; }

bool output_reader_has_gone() {
  pollfd output{STDOUT_FILENO, 0, 0};
  return poll(&output, 1, 0) > 0 && (output.revents & (POLLERR | POLLHUP)) != 0;
}

void check_output() {
  write_output("");
  Backlog::of_process().wait();
  // A network file system reports a full disk only when a descriptor is closed.
  if (const int copy = dup(STDOUT_FILENO); copy >= 0 && close(copy) != 0) output_errno = errno;
  const int code = output_errno.exchange(0);
  const bool failed = code != 0 || std::ferror(stdout) != 0;
  std::clearerr(stdout);
  if (!failed || code == EPIPE || output_reader_has_gone() || (output_is_log && output_is_closed())) return;
  throw Error("cannot write to standard output{}", code == 0 ? "" : ": " + system_reason(code));
}

}  // namespace braid::detail
