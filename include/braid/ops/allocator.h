#pragma once

#include <cstddef>

namespace braid::ops {

/// From now on, the memory of this process's CPU tensors is kept when they are freed, and used again. A steady step
/// then has no page faults, and runs on huge pages where the kernel gives them. Call it before making tensors.
void use_caching_allocator();

/// The most that the allocator has had to hand out, free gaps included. It holds that much.
size_t cached_bytes();

/// Gives the memory that no tensor has back to the kernel.
void release_cached_memory();

}  // namespace braid::ops
