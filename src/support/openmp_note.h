// When a process first uses LLVM's or Intel's OpenMP, the runtime writes a note in /dev/shm, named after the process
// id.

#pragma once

#include <unistd.h>

#include <functional>

namespace braid::detail {

/// Removes the note, which a process that is killed would leave behind.
void remove_openmp_note(pid_t process = getpid());

/// Calls `first_use`, which starts OpenMP, and removes the note. Ranks in containers that share /dev/shm often have the
/// same process id, and OpenMP crashes on a note that another process has only begun to write. So processes with the
/// same id take turns here, and each starts OpenMP with no note in place.
void start_openmp(const std::function<void()>& first_use);

}  // namespace braid::detail
