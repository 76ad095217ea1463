#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace braid::detail {

/// `at::parallel_for` with a grain of 1. That function is inline, and would start the threads of the OpenMP that braid
/// was compiled with. This one runs on LibTorch's threads, whichever OpenMP that build of LibTorch has.
void parallel_for(int64_t count, c10::function_ref<void(int64_t begin, int64_t end)> body);

}  // namespace braid::detail
