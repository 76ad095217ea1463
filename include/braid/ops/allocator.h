#pragma once

/// \file
/// A caching allocator for CPU tensors.

#include <cstddef>

namespace braid::ops {

/// Installs a caching allocator for this process's CPU tensors, like the one that PyTorch has for CUDA. The allocator
/// keeps and reuses the memory of freed tensors, in huge pages if the operating system grants them, so a steady
/// training step has no page faults. Call this function before making tensors.
void use_caching_allocator();

/// Returns the bytes that the caching allocator holds: its peak use, including the free gaps between tensors.
size_t cached_bytes();

/// Returns the cached memory that no tensor uses to the operating system, like `torch.cuda.empty_cache`.
void release_cached_memory();

}  // namespace braid::ops
