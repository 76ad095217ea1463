#pragma once

#include <braid/comm/group.h>

#include <chrono>
#include <functional>

namespace braid::test {

/// Runs `body` on `size` ranks, each a thread with one intra-op thread, and returns when all have ended. A rank that
/// throws or fails an ASSERT ends the others; only that first cause is reported, and an exception is thrown again here.
/// A rank that waits for another for longer than `timeout` throws.
///
/// The ranks share LibTorch's global random generator, so draw random tensors before the call or from an own generator.
void on_ranks(int size, const std::function<void(Group world)>& body, Backend backend = Backend::Shm,
              std::chrono::duration<double> timeout = std::chrono::seconds(60));

}  // namespace braid::test
