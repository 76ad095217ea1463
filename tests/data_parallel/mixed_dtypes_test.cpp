#include <braid/data_parallel/data_parallel.h>
#include <braid/nn/recompute.h>

#include "tests/data_parallel/fully_shard_fixture.h"

namespace braid::test {
namespace {

// A norm of its own, whose float32 buffers make its result float32.
struct FrozenNormImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return ((x - mean) * scale).to(result); }  // NOLINT(*-const): Sequential

  at::ScalarType result = at::kFloat;
  at::Tensor mean = register_buffer("mean", 0.1 * random({4, 1, 1}, 1));
  at::Tensor scale = register_buffer("scale", 1 + 0.1 * random({4, 1, 1}, 2));
};
TORCH_MODULE(FrozenNorm);

Layers normed_layers() {
  namespace nn = torch::nn;
  const auto convolution = [] { return nn::Conv2d(nn::Conv2dOptions(4, 4, 3).padding(1).bias(false)); };
  Layers layers = {
      {"batch", nn::Sequential(convolution(), nn::BatchNorm2d(4), nn::Tanh(), convolution())},
      {"instance",
       nn::Sequential(nn::InstanceNorm2d(nn::InstanceNorm2dOptions(4).affine(true).track_running_stats(true)),
                      nn::Tanh())},
      {"frozen", nn::Sequential(FrozenNorm(), convolution(), FrozenNorm(), nn::GroupNorm(2, 4), FrozenNorm(),
                                nn::LayerNorm(std::vector<int64_t>{4, 3, 3}))},
      {"head", nn::Sequential(nn::Flatten(), nn::Tanh(), nn::BatchNorm1d(nn::BatchNorm1dOptions(36).affine(false)),
                              nn::Linear(36, 5))}};
  for (uint64_t seed = 0; const Layer& layer : layers) {
    randomize(layer.module(), seed++);
    for (const at::Tensor& parameter : layer.module().parameters()) {
      if (parameter.dim() == 1) parameter.data().add_(1);
    }
  }
  return layers;
}

// The same model for plain LibTorch, with each cast made by hand.
Layers cast_by_hand() {
  Layers layers = normed_layers();
  for (const Layer& layer : layers) {
    for (const auto& module : layer.module().children()) {
      if (auto* frozen = module->as<FrozenNorm>()) frozen->result = at::kBFloat16;
      for (const at::Tensor& parameter : module->parameters()) {
        parameter.set_data(parameter.data().to(at::kBFloat16));
        if (!module->buffers().empty()) parameter.set_data(parameter.data().to(at::kFloat));
      }
    }
  }
  return layers;
}

TEST(MixedDtypes, NormsWithBuffersComputeInBfloat16AndKeepFloat32Statistics) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    for (const std::string_view layout : {"alone", "ddp", "fsdp", "recomputed"}) {
      SCOPED_TRACE(layout);
      const Layers plain = cast_by_hand();
      const Layers layers = normed_layers();
      std::optional<DataParallel<Layers>> ddp;
      if (layout == "recomputed") recompute(layers);
      if (layout == "alone" || layout == "ddp") set_precision(layers, {.compute_dtype = at::kBFloat16});
      if (layout == "ddp") ddp.emplace(layers, world, DataParallelOptions{.broadcast_buffers = false});
      if (layout == "fsdp" || layout == "recomputed") fully_shard(layers, axes, {.compute_dtype = at::kBFloat16});

      for (const bool training : {true, true, false}) {
        const at::Tensor x = random({32, 4, 3, 3}, world.rank());
        const auto run = [training](const Layers& model, const at::Tensor& input) {
          for (const Layer& layer : model) layer.module().train(training);
          for (const Parameter& parameter : parameters(model)) parameter.local().mutable_grad().reset();
          const at::Tensor y = forward(model, {input})[0];
          (y.to(at::kFloat) - random(y.sizes(), 7)).square().mean().backward();
          return y;
        };
        EXPECT_TRUE(run(layers, x).equal(run(plain, x.to(at::kBFloat16))));
        if (layout != "alone") reduce_by_hand(parameters(plain), world);
        expect_gradients(parameters(layers), parameters(plain), 0.01);
      }
      for (size_t i = 0; i < layers.size(); ++i) {
        for (const auto& buffer : plain[i].module().named_buffers()) {
          const at::Tensor actual = layers[i].module().named_buffers()[buffer.key()];
          EXPECT_EQ(actual.scalar_type(), buffer.value().scalar_type()) << buffer.key();
          EXPECT_TRUE(actual.equal(buffer.value())) << buffer.key();
        }
      }
    }
  });
}

// In bfloat16, a running mean of 1 would not move by a ten-thousandth.
TEST(MixedDtypes, StatisticsTakeStepsThatBfloat16WouldRoundAway) {
  torch::nn::BatchNorm1d norm(torch::nn::BatchNorm1dOptions(1).momentum(1e-4));
  norm->running_mean.fill_(1);
  const Layers layers = {{"norm", norm}};
  set_precision(layers, {.compute_dtype = at::kBFloat16});
  forward(layers, {torch::tensor({{1.0}, {3.0}})});
  EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 1.0001F);
  EXPECT_ANY_THROW(at::mm(at::ones({1, 1}), at::ones({1, 1}, at::kBFloat16))) << "the casts have outlived the layer";
}

}  // namespace
}  // namespace braid::test
