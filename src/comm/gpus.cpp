#include <braid/comm/gpus.h>
#include <braid/error.h>

#include "support/descriptor.h"

#include <sys/wait.h>
#include <unistd.h>

namespace braid {

int gpu_count_before_fork() {
  if (!built_with_cuda()) return 0;
  detail::Pipe answer{0};
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start a process to count the GPUs: {}", detail::system_reason());
  if (child == 0) {
    const int count = gpu_count();
    _exit(write(answer.writer.get(), &count, sizeof count) < 0 ? 1 : 0);
  }
  answer.writer = detail::Descriptor();
  int count = 0;
  const bool answered = TEMP_FAILURE_RETRY(read(answer.reader.get(), &count, sizeof count)) == sizeof count;
  TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  if (!answered) throw Error("the process that counts the GPUs has crashed; check CUDA's driver with nvidia-smi");
  return count;
}

}  // namespace braid
