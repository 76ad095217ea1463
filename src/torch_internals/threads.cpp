#include "torch_internals/threads.h"

#include <braid/error.h>

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace braid::detail {

void parallel_for(int64_t count, c10::function_ref<void(int64_t begin, int64_t end)> body) {
  // LibTorch's C interface would turn an exception into a status.
  struct Loop {
    c10::function_ref<void(int64_t, int64_t)> body;
    std::atomic_flag has_failed;
    std::exception_ptr first_error;
  } loop{.body = body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Loop& running = *static_cast<Loop*>(context);
    try {
      running.body(begin, end);
    } catch (...) {
      if (!running.has_failed.test_and_set()) running.first_error = std::current_exception();
    }
  };
  if (torch_parallel_for(0, count, 1, run, &loop) != 0) throw Error("LibTorch could not run a loop on its threads");
  if (loop.first_error) std::rethrow_exception(loop.first_error);
}

}  // namespace braid::detail
