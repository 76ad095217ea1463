#include "support/openmp_note.h"

#include "support/descriptor.h"

#include <fmt/format.h>

#include <fcntl.h>

#include <chrono>
#include <thread>

namespace braid::detail {
namespace {

constexpr const char* kNotesFolder = "/dev/shm";

/// The turn lasts until the result is closed. It is a lock on the byte of the folder whose offset is the process id, so
/// it leaves no file, and holds up no process with another id. A folder takes only shared locks, so a process first
/// locks and then looks for a second holder. After 5 s this goes on without the turn, since that holder may be
/// suspended.
Descriptor take_turn() {
  for (int attempt = 0; attempt < 500; ++attempt) {
    if (attempt > 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    Descriptor folder(open(kNotesFolder, O_RDONLY | O_CLOEXEC));
    struct flock own = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = getpid(), .l_len = 1, .l_pid = 0};
    struct flock other = own;
    other.l_type = F_WRLCK;
    const bool can_lock = fcntl(folder.get(), F_OFD_SETLK, &own) == 0 && fcntl(folder.get(), F_OFD_GETLK, &other) == 0;
    if (!can_lock || other.l_type == F_UNLCK) return folder;
  }
  return Descriptor();
}

}  // namespace

void remove_openmp_note(pid_t process) {
  unlink(fmt::format("{}/__KMP_REGISTERED_LIB_{}_{}", kNotesFolder, process, getuid()).c_str());
}

void start_openmp(const std::function<void()>& first_use) {
  const Descriptor turn = take_turn();
  remove_openmp_note();
  first_use();
  remove_openmp_note();
}

}  // namespace braid::detail
