#include "tests/helpers/unet.h"

#include "tests/helpers/parity.h"

namespace braid::test {
namespace {

namespace nn = torch::nn;

struct ConvBlock : nn::Module {
  explicit ConvBlock(int64_t in)
      : conv(register_module("conv", nn::Conv2d(nn::Conv2dOptions(in, UNetImpl::kChannels, 3).padding(1).bias(false)))),
        norm(register_module("norm", nn::BatchNorm2d(UNetImpl::kChannels))) {}

  // Returns what goes on, at half the size, and what is skipped over.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& x) {
    const at::Tensor y = norm(conv(x)).tanh_();
    return {at::avg_pool2d(y, 2, 2, 0, /*ceil_mode=*/true), y};
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& skipped) {
    const at::Tensor larger = at::upsample_nearest2d(x, skipped.sizes().slice(2));
    return norm(conv(at::cat({larger, skipped}, 1))).tanh_();
  }

  nn::Conv2d conv;
  nn::BatchNorm2d norm;
};

}  // namespace

UNetImpl::UNetImpl(int levels)
    : down(register_module("down", nn::ModuleList())), up(register_module("up", nn::ModuleList())) {
  for (int i = 0; i < levels; ++i) {
    down->push_back(std::make_shared<ConvBlock>(kChannels));
    up->push_back(std::make_shared<ConvBlock>(2 * kChannels));
  }
  randomize(*this, 0);
}

at::Tensor UNetImpl::forward(at::Tensor x) {
  Tensors skips;
  for (const auto& block : *down) std::tie(x, skips.emplace_back()) = block->as<ConvBlock>()->forward(x);
  for (const auto& block : *up) {
    x = block->as<ConvBlock>()->forward(x, skips.back());
    skips.pop_back();
  }
  return x;
}

Layers UNetImpl::as_layers() const {
  Layers all;
  for (size_t i = 0; i < down->size(); ++i) {
    all.emplace_back(fmt::format("down.{}", i), down->ptr<ConvBlock>(i)).write(fmt::format("skip{}", i));
  }
  for (size_t i = 0; i < up->size(); ++i) {
    all.emplace_back(fmt::format("up.{}", i), up->ptr<ConvBlock>(i)).read(fmt::format("skip{}", up->size() - 1 - i));
  }
  return all;
}

}  // namespace braid::test
