#pragma once

/// \file
/// Moves layers and batches to a GPU.

#include <braid/nn/layer.h>

namespace braid {

/// Moves the layers' parameters and buffers to `device`: at once, or as each deferred layer is built. A parameter that
/// has no value yet is only allocated on the device. Call `to_device` after `parallelize`, and before `set_precision`
/// and data parallelism.
void to_device(const Layers& layers, at::Device device);

/// Replaces each of `tensors` by a copy on `device`, which may be used once the future has been waited for. A copy from
/// the CPU to a GPU goes through pinned memory, on a stream of its own, so it overlaps the work that is enqueued, and
/// waiting for it holds up only the current stream. Waiting for a copy to the CPU holds up the host until the GPU has
/// come to that copy.
Future copy_async(Tensors& tensors, at::Device device);

}  // namespace braid
