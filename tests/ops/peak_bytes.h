#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <functional>
#include <memory>

namespace braid::test {

/// Runs `work`, and returns the most memory that the CPU tensors which it allocated on this thread held at one time.
inline int64_t peak_bytes(const std::function<void()>& work) {
  struct Watcher : c10::MemoryReportingInfoBase {
    bool memoryProfilingEnabled() const override { return true; }
    void reportMemoryUsage(void* /*address*/, int64_t change, size_t /*allocated*/, size_t /*reserved*/,
                           c10::Device /*device*/) override {
      now += change;
      peak = std::max(peak, now);
    }

    int64_t now = 0;
    int64_t peak = 0;
  };
  const auto watcher = std::make_shared<Watcher>();
  const c10::DebugInfoGuard watching(c10::DebugInfoKind::PROFILER_STATE, watcher);
  work();
  return watcher->peak;
}

}  // namespace braid::test
