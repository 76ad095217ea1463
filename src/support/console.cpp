#include "support/console.h"

#include "support/descriptor.h"
#include "support/unicode.h"

#include <poll.h>

#include <atomic>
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
  const Character character = first_character(text);
  const int32_t code = character.code;
  const auto within = [code](int32_t first, int32_t last) { return code >= first && code <= last; };
  const bool is_control = (code < ' ' && code != '\n' && code != '\t') || within(0x7F, 0x9F);
  const bool breaks_or_reverses_line = within(0x2028, 0x202E) || within(0x2066, 0x2069);
  return is_control || breaks_or_reverses_line ? 0 : character.bytes;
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
