#include <braid/ops/allocator.h>

#include "support/arena.h"
#include "support/resource_limits.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <malloc.h>

namespace braid::ops {
namespace {

braid::detail::Arena& tensor_arena() {
  static auto* const arena = new braid::detail::Arena();  // Static tensors may outlive any destructor.
  return *arena;
}

struct CachingAllocator final : c10::Allocator {
  static void release(void* memory) {
    if (!tensor_arena().release(memory)) c10::free_cpu(memory);
  }

  c10::DataPtr allocate(size_t bytes) override {
    // Smaller ones would only cut the gaps up, and malloc is good at them.
    constexpr size_t kSmallest = size_t{16} << 10;
    void* const memory = bytes < kSmallest ? c10::alloc_cpu(bytes) : tensor_arena().allocate(bytes);
    return {memory, memory, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

void use_caching_allocator() {
  // MKL loads its kernels at their first use, and ends the process if tensors have left no room for them by then.
  if (braid::detail::memory_is_limited()) at::mm(at::ones({8, 8}), at::ones({8, 8})).sqrt();
#ifndef BRAID_SANITIZED  // A sanitizer must see each tensor come and go.
  static CachingAllocator allocator;
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
#endif
#ifdef __GLIBC__
  // The same for the kernels' working memory.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
#endif
}

size_t cached_bytes() { return tensor_arena().extent(); }

void release_cached_memory() { tensor_arena().trim(); }

}  // namespace braid::ops
