#pragma once

#include <braid/nn/layer.h>

#include <torch/nn/modules/container/modulelist.h>

namespace braid::test {

/// A U-Net of `2 * levels` blocks of convolution and batch norm, named `down.N` and `up.N`. Each up block also takes
/// the output of a down block. It maps [batch, kChannels, height, width] to the same shape.
struct UNetImpl : torch::nn::Module {
  static constexpr int64_t kChannels = 3;

  explicit UNetImpl(int levels);
  at::Tensor forward(at::Tensor x);
  /// One layer for each block, with the skip connections as named values.
  Layers as_layers() const;

  torch::nn::ModuleList down;
  torch::nn::ModuleList up;
};
TORCH_MODULE(UNet);

}  // namespace braid::test
