#pragma once

// A pretend accelerator, which is as strict as a GPU: its tensors do not mix with the CPU's, and reading their memory
// from the host crashes. It computes by copying to the CPU. It has no streams, and so finds no fault in their use.

#include <c10/core/DeviceType.h>

#include <atomic>

namespace braid::test {

/// Installs it on the first call.
at::DeviceType mock_device();

/// How often this thread has read from it, which on a GPU waits for all the work before.
int& reads_from_mock();

/// While this is set, it says that none of its work is done.
std::atomic<bool>& mock_is_stuck();

}  // namespace braid::test
