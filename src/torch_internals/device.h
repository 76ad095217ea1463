#pragma once

// Devices and streams of any type, without that type's headers. LibTorch's public `at::accelerator` functions serve
// only the one accelerator that it was built for, so these use the private interface beneath them.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace braid::detail {

/// The flag of an event that keeps its time. LibTorch has renamed it from BACKEND_DEFAULT to TIMING.
inline constexpr c10::EventFlag kTimedEvent{1};

inline c10::DeviceIndex device_count(c10::DeviceType type) { return c10::impl::VirtualGuardImpl(type).deviceCount(); }

/// Makes `device` the calling thread's current device of its type.
inline void set_current_device(c10::Device device) { c10::impl::VirtualGuardImpl(device.type()).setDevice(device); }

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The next stream in the device's pool of high-priority streams.
inline c10::Stream high_priority_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

/// Keeps the allocator from reusing the tensor's memory until `stream` has done the work that is queued on it.
inline void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

}  // namespace braid::detail
