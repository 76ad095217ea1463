#include <braid/launch/launch.h>
#include <braid/launch/program.h>

#include "launch/failure.h"
#include "support/console.h"
#include "support/openmp_note.h"
#include "support/resource_limits.h"
#include "support/signals.h"
#include "support/unfinished.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

namespace braid {
namespace {

/// Opens /dev/null the wrong way round in the place of each, so that using it still fails.
void fill_closed_descriptors() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

}  // namespace

int run_program(const std::function<int()>& body) {
  fill_closed_descriptors();
  // Handled and not ignored, because the programs that `braid launch` starts would inherit that.
  for (const int signal : {SIGPIPE, SIGXFSZ}) detail::handle_signal(signal, [](int, siginfo_t*, void*) {});
  detail::Unfinished::remove_on_stop_signals();
  detail::remove_openmp_note();
  detail::raise_open_file_limit();
#ifdef __GLIBC__
  // Or malloc would reserve 64 MB for each thread.
  if (detail::memory_is_limited()) mallopt(M_ARENA_MAX, 1);
#endif
  std::set_terminate(detail::report_uncaught_error);
  try {
    const int status = body();
    if (status == 0) detail::check_output();
    return status;
  } catch (const std::exception& error) {
    return report_failure(error);
  }
}

}  // namespace braid
