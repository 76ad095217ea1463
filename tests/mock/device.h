#pragma once

// What joins the machine to LibTorch, as the device type PrivateUse1.

#include "tests/mock/machine.h"

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <bit>

namespace braid::mock {

/// The calling thread's current stream on `device`.
StreamId stream_on(at::Device device);

/// Turns an address into one at which the host crashes, and back. A GPU's tensors have such addresses.
inline void* flipped(const void* address) {
  return std::bit_cast<void*>(std::bit_cast<uintptr_t>(address) ^ (1ULL << 62));
}

at::Allocator* gpu_allocator();
bool is_pinned(const void* address);

/// Notes that `kernel` uses the tensor, and returns a tensor on the CPU over the same memory, for the kernel alone.
/// That alias does not keep the memory from the allocator, just as a pointer in a real kernel's arguments does not.
at::Tensor use(Kernel& kernel, const at::Tensor& tensor, bool writes);

/// Notes a wait of this kind, and the calls of `Future::wait` that the thread is in. Returns false if the kind is
/// removed.
bool takes_effect(const std::string& kind);

/// Kernels run in any rank's thread, whose modes they must not see.
class PlainCpuScope {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::NoGradGuard no_grad_;
};

void register_operators();

/// The dispatch key under which the mock keeps its own computation of each operator that the CPU lacks.
inline constexpr c10::DispatchKey kCudaStandIns = c10::DispatchKey::PrivateUse2;
void register_cuda_operators();

}  // namespace braid::mock
