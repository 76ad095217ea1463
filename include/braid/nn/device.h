#pragma once

#include <braid/nn/layer.h>

namespace braid {

/// Moves the layers' parameters and buffers to `device`: at once, or as each deferred layer is built. A parameter that
/// has no value yet is only allocated on the device. Call `to_device` after `parallelize`, and before `set_precision`
/// and data parallelism.
void to_device(const Layers& layers, at::Device device);

}  // namespace braid
