#include "tests/helpers/mlp.h"

#include "tests/helpers/parity.h"

namespace braid::test {

MlpImpl::MlpImpl(int64_t dim, int64_t hidden)
    : norm(register_module("norm", Hooked<torch::nn::LayerNorm>(torch::nn::LayerNormOptions({dim})))),
      up(register_module("up", torch::nn::Linear(dim, hidden))),
      down(register_module("down", Hooked<torch::nn::Linear>(hidden, dim))) {}

at::Tensor MlpImpl::forward(const at::Tensor& x) { return x + down(at::gelu(up(norm(x)))); }

MlpStackImpl::MlpStackImpl(int depth, uint64_t seed) : layers(register_module("layers", torch::nn::ModuleList())) {
  for (int i = 0; i < depth; ++i) layers->push_back(Mlp(kDim, kHidden));
  randomize(*this, seed);
}

at::Tensor MlpStackImpl::forward(at::Tensor x) {
  for (const auto& layer : *layers) x = layer->as<Mlp>()->forward(x);
  return x;
}

Layers MlpStackImpl::as_layers() const {
  Layers all;
  for (size_t i = 0; i < layers->size(); ++i) all.emplace_back(fmt::format("layers.{}", i), layers->ptr<MlpImpl>(i));
  return all;
}

}  // namespace braid::test
