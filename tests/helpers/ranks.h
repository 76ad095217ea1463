#pragma once

#include <braid/comm/group.h>

#include "comm/session.h"

#include <chrono>
#include <functional>
#include <vector>

namespace braid::test {

/// Runs `body` on `size` ranks, each a thread with one intra-op thread, and returns when all have ended. A rank that
/// throws or fails an ASSERT ends the others; only that first cause is reported, and an exception is thrown again here.
/// A rank that waits for another for longer than `timeout` throws.
///
/// The ranks share LibTorch's global random generator, so draw random tensors before the call or from an own generator.
void on_ranks(int size, const std::function<void(Group world)>& body, Backend backend = Backend::Shm,
              std::chrono::duration<double> timeout = std::chrono::seconds(60));

struct Cluster {
  /// For each rank, the first rank of the host that it pretends to be on.
  std::vector<int> hosts;
  Backend backend = Backend::Auto;
  std::chrono::duration<double> timeout = std::chrono::seconds(60);
  at::DeviceType device = at::kCPU;
  /// Has the last word on each rank's session.
  std::function<void(detail::Session&)> prepare = {};
};

void on_cluster(const Cluster& cluster, const std::function<void(Group world)>& body);

}  // namespace braid::test
