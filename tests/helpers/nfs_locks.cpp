// Preloaded, this makes `flock` behave as it does between hosts on NFS. A lock on a folder holds against no other host,
// and an exclusive lock needs a file that is open for writing.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" int flock(int descriptor, int operation) noexcept {
  struct stat status{};
  if (fstat(descriptor, &status) == 0 && S_ISDIR(status.st_mode)) return 0;
  if ((operation & LOCK_EX) != 0 && (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY) {
    errno = EBADF;
    return -1;
  }
  return static_cast<int>(syscall(SYS_flock, descriptor, operation));
}
