#pragma once

#include <braid/nn/layer.h>

namespace braid {

/// Moves the layers' parameters and buffers to `device`: at once, or as each deferred layer is built. A parameter that
/// has no value yet is only allocated there. Call it after `parallelize` and before data parallelism.
void to_device(const Layers& layers, at::Device device);

}  // namespace braid
