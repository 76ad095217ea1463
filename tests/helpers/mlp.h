#pragma once

#include <braid/nn/hooked.h>
#include <braid/nn/layer.h>

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace braid::test {

/// x + down(gelu(up(norm(x)))), from stock modules.
struct MlpImpl : torch::nn::Module {
  MlpImpl(int64_t dim, int64_t hidden);
  at::Tensor forward(const at::Tensor& x);

  Hooked<torch::nn::LayerNorm> norm;
  torch::nn::Linear up;
  Hooked<torch::nn::Linear> down;
};
TORCH_MODULE(Mlp);

/// The model of the parallelism tests: MLPs named `layers.N`, with sizes that few rank counts divide. Stacks of the
/// same `seed` have the same weights, whichever thread makes them.
struct MlpStackImpl : torch::nn::Module {
  static constexpr int64_t kDim = 10;
  static constexpr int64_t kHidden = 13;

  explicit MlpStackImpl(int depth, uint64_t seed = 0);
  at::Tensor forward(at::Tensor x);
  /// One layer for each MLP, with this module's parameters under the same names.
  Layers as_layers() const;

  torch::nn::ModuleList layers;
};
TORCH_MODULE(MlpStack);

}  // namespace braid::test
