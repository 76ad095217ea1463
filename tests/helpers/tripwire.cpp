// A library for LD_PRELOAD, which kills a rank of an unchanged braid at a moment too short to hit from outside.
//
// While the file TRIP_FILE exists, each rank counts its passes of TRIP_AT, which is "update", or else a pattern for the
// files that it opens. The first rank to pass TRIP_AFTER + 1 times removes the file, and kills itself. With TRIP_RANK,
// only that rank counts.

#include <ATen/ops/to_dense_native.h>
#include <ATen/ops/to_dense_ops.h>

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <string>

namespace {

std::string variable(const char* name) { return std::getenv(name) == nullptr ? "" : std::getenv(name); }

void pass(const char* place) {
  static std::atomic<int> passes = 0;
  if (fnmatch(variable("TRIP_AT").c_str(), place, 0) != 0 || variable("WORLD_SIZE") == "1") return;
  if (!variable("TRIP_RANK").empty() && variable("TRIP_RANK") != variable("RANK")) return;
  const std::string file = variable("TRIP_FILE");
  if (access(file.c_str(), F_OK) == 0 && passes++ >= std::stoi(variable("TRIP_AFTER")) && unlink(file.c_str()) == 0)
    raise(SIGKILL);
}

}  // namespace

// In a step, only the optimisers call this: once for each parameter as they prepare, and once as they update it.
at::Tensor at::_ops::to_dense::call(const at::Tensor& self, ::std::optional<at::ScalarType> dtype,
                                    ::std::optional<bool> masked_grad) {
  pass("update");
  return at::native::to_dense(self, dtype, masked_grad);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved ones.
extern "C" int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
  va_end(arguments);
  pass(path);
  return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}
