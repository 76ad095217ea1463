#include <braid/data_parallel/data_parallel.h>
#include <braid/nn/recompute.h>

#include "tests/data_parallel/fully_shard_fixture.h"
#include "tests/helpers/errors.h"
#include "tests/ops/peak_bytes.h"

namespace braid::test {
namespace {

Layers critic_layers() {
  namespace nn = torch::nn;
  Layers layers = {
      {"features", nn::Sequential(nn::Unflatten(1, std::vector<int64_t>{2, 5}), nn::Conv1d(2, 5, 2), nn::Softplus())},
      {"normed", nn::Sequential(nn::Conv1d(nn::Conv1dOptions(5, 5, 3).bias(false)), nn::Tanh(), nn::BatchNorm1d(5),
                                nn::Flatten())},
      {"mlp", Mlp(MlpStackImpl::kDim, MlpStackImpl::kHidden)},
      {"score", nn::Linear(MlpStackImpl::kDim, 1)}};
  for (uint64_t seed = 0; const Layer& layer : layers) randomize(layer.module(), seed++);
  return layers;
}

Tensors slopes_of(const at::Tensor& value, const Tensors& at) {
  return torch::autograd::grad({value}, at, {}, /*retain_graph=*/true, /*create_graph=*/true);
}

at::Tensor score_of(const Layers& critic, const at::Tensor& x) { return forward(critic, {x})[0].to(at::kFloat); }

at::Tensor gradient_penalty(const Layers& critic, const at::Tensor& x) {
  const at::Tensor input = x.clone().requires_grad_();
  return (slopes_of(score_of(critic, input).sum(), {input})[0].norm(2, {1}) - 1).square().mean();
}

at::Tensor wgan_loss(const Layers& critic, const Group& world, int step) {
  const at::Tensor real = random({16, MlpStackImpl::kDim}, (100 * step) + world.rank());
  const at::Tensor fake = random({16, MlpStackImpl::kDim}, (100 * step) + world.rank() + 50);
  const at::Tensor fake_score = score_of(critic, fake).square().mean();
  const at::Tensor penalty = gradient_penalty(critic, real.lerp(fake, 0.3));
  return fake_score + 10 * penalty - score_of(critic, real).mean();
}

void expect_penalties(const Twins& twins) {
  for (int step = 0; step < 2; ++step) {
    twins.backward([&](const Layers& critic) { return wgan_loss(critic, twins.world, step); });
    twins.expect_parity_and_step();
  }
  // The output layer's bias has no part in the penalty, and gets no gradient.
  twins.backward([&](const Layers& critic) { return gradient_penalty(critic, batch_of(twins.world)); });
  twins.expect_parity_and_step();
}

TEST(SecondDerivatives, AGradientPenaltyIsRightInEveryModeOfFsdp) {
  for (const auto& [replicas, shards] : {std::pair(1, 1), {1, 3}, {2, 2}}) {
    on_mesh(replicas, shards, [](const Group& world, const DataAxes& axes) {
      for (const bool reshard : {true, false}) {
        for (const bool overlap : {true, false}) {
          expect_penalties(Twins(critic_layers, world, axes, {.reshard_after_forward = reshard, .overlap = overlap}));
        }
      }
    });
  }
}

TEST(SecondDerivatives, ReduceOnceAndGatherOnlyWhatWasFreed) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    for (const bool reshard : {true, false}) {
      const Layers layers = mlp_layers();
      fully_shard(layers, axes, {.reshard_after_forward = reshard});
      const CommCounter counter;
      gradient_penalty(layers, batch_of(world)).backward();
      EXPECT_EQ(counts_of(counter), (Counts{reshard ? 4 * kDepth : kDepth, kDepth, 0}));
    }
  });
}

TEST(SecondDerivatives, FreeEachUnitBeforeTheNext) {
  on_ranks(2, [](const Group& world) {
    constexpr int64_t kWide = 128;
    Layers layers;
    for (int i = 0; i < 6; ++i) layers.push_back(layer_of(std::to_string(i), {random({kWide, kWide}, i)}, project));
    fully_shard(layers, world);
    EXPECT_LT(peak_bytes([&] { gradient_penalty(layers, random({2, kWide}, 0)); }), 2 * kWide * kWide * 4);
  });
}

TEST(SecondDerivatives, TakeTiedAndNestedUnitsAndRanksThatBranch) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    for (const bool recomputed : {false, true}) {
      const auto build = [&](bool sharded) {
        const at::Tensor tied = square_weight(0);
        const Layer inner = layer_of("inner", {square_weight(1)}, project);
        const auto outer = std::make_shared<torch::nn::Module>();
        const at::Tensor own = outer->register_parameter("own", square_weight(2));
        outer->register_module("inner", inner.module().shared_from_this());
        const auto branch = [&](const at::Tensor& x, const Tensors& w) {
          return world.rank() == 0 ? project(x, w) : x;
        };
        Layers layers = {
            layer_of("first", {tied}, project),
            {"outer",
             {outer, [=](const Tensors& x) { return Tensors{project(inner({project(x[0], {own})})[0], {own})}; }}},
            layer_of("branch", {square_weight(3)}, branch),
            layer_of("last", {tied}, project)};
        if (sharded) fully_shard(inner, axes);
        if (sharded && recomputed) recompute(layers);
        if (sharded) fully_shard(layers, axes);
        return layers;
      };
      const Layers plain = build(false);
      const Layers layers = build(true);
      for (const Layers& model : {plain, layers}) wgan_loss(model, world, 0).backward();
      reduce_by_hand(parameters(plain), world);
      expect_gradients(parameters(layers), parameters(plain));
    }
  });
}

TEST(SecondDerivatives, ReachParametersThirdOrdersAndForwardsThatDifferentiate) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    const Twins twins(mlp_layers, world, axes);
    twins.backward([&](const Layers& model) {
      Tensors weights;
      for (const Parameter& parameter : parameters(model)) weights.push_back(parameter.tensor());
      at::Tensor squares = at::zeros({});
      for (const at::Tensor& slope : slopes_of(loss_of(model, batch_of(world)), weights))
        squares = squares + slope.square().sum();
      return 0.01 * squares;
    });
    twins.expect_parity_and_step();

    const auto smooth = [] {
      return Layers{layer_of("a", {square_weight(0)}, project), layer_of("b", {square_weight(1)}, project)};
    };
    const Twins third(smooth, world, axes);
    third.backward([&](const Layers& model) {
      const at::Tensor x = batch_of(world).requires_grad_();
      return slopes_of(slopes_of(loss_of(model, x), {x})[0].square().sum(), {x})[0].square().sum();
    });
    third.expect_parity_and_step();

    const auto force_field = [&](bool sharded) {
      const Layer energy = layer_of("energy", {square_weight(0)}, project);
      const auto field = std::make_shared<torch::nn::Module>();
      const at::Tensor own = field->register_parameter("own", square_weight(1));
      field->register_module("energy", energy.module().shared_from_this());
      Layers layers = {{"field", {field, [=](const Tensors& x) {
                                    return Tensors{project(slopes_of(energy(x)[0].sum(), x)[0], {own})};
                                  }}}};
      if (sharded) fully_shard({energy, layers[0]}, axes);
      loss_of(layers, batch_of(world).requires_grad_()).backward();
      return layers;
    };
    const Parameters expected = parameters(force_field(false));
    reduce_by_hand(expected, world);
    expect_gradients(parameters(force_field(true)), expected);
  });
}

TEST(SecondDerivatives, PassThroughRecomputedLayers) {
  for (const Recompute mode : {Recompute::Full, Recompute::Selective}) {
    const Layers plain = critic_layers();
    const Layers layers = critic_layers();
    recompute(layers, mode);
    for (const Layers& critic : {plain, layers}) wgan_loss(critic, Group(), 0).backward();
    expect_gradients(parameters(layers), parameters(plain));
    EXPECT_TRUE(close(layers[1].module().buffers()[0], plain[1].module().buffers()[0]));
  }
}

// With weights in double and a compute dtype of float32, the master weights' gradients can be compared closely.
TEST(SecondDerivatives, ReachMasterWeightsAloneAndUnderDdpAndFsdp) {
  on_mesh(1, 2, [](const Group& world, const DataAxes& axes) {
    for (const std::string_view layout : {"alone", "ddp", "fsdp"}) {
      for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
        const Layers plain = critic_layers();
        const Layers layers = critic_layers();
        for (const Layer& layer : layers) layer.module().to(dtype == at::kFloat ? at::kDouble : at::kFloat);
        set_precision(layers, {.compute_dtype = dtype});
        std::optional<DataParallel<Layers>> ddp;
        if (layout == "ddp") ddp.emplace(layers, world);
        if (layout == "fsdp") fully_shard(layers, axes);
        for (const Layers& critic : {plain, layers}) {
          wgan_loss(critic, world, 0).backward();
          gradient_penalty(critic, random({16, MlpStackImpl::kDim}, world.rank())).backward();
        }
        if (layout != "alone") reduce_by_hand(parameters(plain), world);
        expect_gradients(parameters(layers), parameters(plain), dtype == at::kFloat ? 1e-5 : 0.1);
        EXPECT_THAT([&] { layers[3].parameters()[0].tensor().sum(); }, throws<c10::Error>("'score.weight'"));
      }
    }
  });
}

}  // namespace
}  // namespace braid::test
