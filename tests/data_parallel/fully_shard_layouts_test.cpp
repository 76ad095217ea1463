#include <braid/ops/ops.h>
#include <braid/optim/clip.h>

#include "tests/data_parallel/fully_shard_fixture.h"

#include <random>

namespace braid::test {
namespace {

struct Layout {
  int replicas;
  int shards;
  Backend backend = Backend::Shm;
};

class EveryLayout : public ::testing::TestWithParam<Layout> {
 protected:
  static void run(const std::function<void(const Group&, const DataAxes&)>& body) {
    on_mesh(GetParam().replicas, GetParam().shards, body, GetParam().backend);
  }
};

INSTANTIATE_TEST_SUITE_P(FullyShard, EveryLayout,
                         ::testing::Values(Layout{1, 1}, Layout{2, 1}, Layout{1, 2}, Layout{1, 3}, Layout{2, 2},
                                           Layout{2, 2, Backend::Gloo}),
                         [](const auto& test) {
                           const Layout& layout = test.param;
                           return fmt::format("{}x{}_{}", layout.replicas, layout.shards, to_string(layout.backend));
                         });

TEST_P(EveryLayout, EverySequenceOfModesGivesThePlainGradientsWithExactlyItsCollectives) {
  const std::vector<std::vector<Accumulation>> steps = {{kReduced},
                                                        {kReduced, kReduced},
                                                        {kSharded, kSharded, kReduced},
                                                        {kUnsharded, kUnsharded, kReduced},
                                                        {kUnsharded, kSharded, kUnsharded, kReduced},
                                                        {kSharded, kReduced, kUnsharded, kReduced}};
  run([&](const Group& world, const DataAxes& axes) {
    const int64_t sharded_units = axes.shard.size() > 1 ? kDepth : 0;
    const int64_t replicated_units = axes.replicate.size() > 1 ? kDepth : 0;
    for (const bool reshard : {true, false}) {
      for (const bool overlap : {true, false}) {
        const Twins twins(mlp_layers, world, axes, {.reshard_after_forward = reshard, .overlap = overlap});
        int number = 0;
        for (const auto& modes : steps) {
          for (const Accumulation mode : modes) {
            twins.sharded.set_accumulation(mode);
            const CommCounter counter;
            twins.backward(number++);
            EXPECT_EQ(counts_of(counter),
                      (Counts{sharded_units * (reshard ? 2 : 1), mode == kUnsharded ? 0 : sharded_units,
                              mode == kReduced ? replicated_units : 0}));
          }
          twins.expect_parity_and_step();
        }
        expect_values(twins.sharded.parameters(), parameters(twins.plain));
      }
    }
  });
}

TEST_P(EveryLayout, StockOptimisersFollowThePlainRun) {
  run([](const Group& world, const DataAxes& axes) {
    const Twins twins(mlp_layers, world, axes);
    std::vector<std::unique_ptr<torch::optim::Optimizer>> optimizers;
    for (const Layers& model : {twins.plain, twins.layers}) {
      const auto momentum = torch::optim::SGDOptions(0.01).momentum(0.9);
      optimizers.push_back(std::make_unique<torch::optim::AdamW>(local_tensors(parameters({model[0], model[1]}))));
      optimizers.push_back(std::make_unique<torch::optim::SGD>(local_tensors(model[2].parameters()), momentum));
    }
    for (int step = 0; step < 4; ++step) {
      for (const auto& optimizer : optimizers) optimizer->zero_grad(/*set_to_none=*/step % 2 == 0);
      twins.backward(step);
      reduce_by_hand(parameters(twins.plain), world);
      for (const auto& optimizer : optimizers) optimizer->step();
    }
    const NamedTensors state = twins.sharded.full_state();
    EXPECT_EQ(state.size(), parameters(twins.plain).size());
    for (const Parameter& plain : parameters(twins.plain)) EXPECT_TRUE(close(state.at(plain.name()), plain.tensor()));
  });
}

TEST_P(EveryLayout, RanksMayTakeDifferentBranchesInsideAUnit) {
  run([](const Group& world, const DataAxes& axes) {
    const bool first = world.rank() == 0;
    const auto build = [&] {
      const auto skipped = [=](const at::Tensor& x, const Tensors& w) { return first ? project(x, w) : x; };
      const auto either = [=](const at::Tensor& x, const Tensors& w) { return project(x, {w[first ? 0 : 1]}); };
      const auto deaf = [=](const at::Tensor& x, const Tensors& w) { return first ? project(x, w) : w[0].sin(); };
      return Layers{layer_of("skipped", {square_weight(1)}, skipped),
                    layer_of("either", {square_weight(2), square_weight(3), square_weight(4)}, either),
                    layer_of("deaf", {square_weight(5)}, deaf)};
    };
    const Twins twins(build, world, axes);
    twins.backward();
    EXPECT_FALSE(twins.layers[1].parameters()[2].local().grad().defined());
    twins.expect_parity_and_step();
  });
}

TEST_P(EveryLayout, AUnitUsedOnlyBeforeTheSynchronisingMicrobatchIsStillReduced) {
  run([](const Group& world, const DataAxes& axes) {
    const Layers plain = mlp_layers();
    const Layers layers = mlp_layers();
    std::vector<FullyShardedLayers> units;
    for (const Layer& layer : layers) units.push_back(fully_shard(layer, axes));
    for (const Accumulation first : {kUnsharded, kSharded}) {
      for (const auto& unit : units) unit.set_accumulation(first);
      for (const Layers& model : {plain, layers}) loss_of(model, batch_of(world)).backward();
      for (const auto& unit : units) unit.set_accumulation(kReduced);
      for (const Layers& model : {plain, layers}) loss_of({model[0], model[2]}, batch_of(world, 1)).backward();

      reduce_by_hand(parameters(plain), world);
      expect_gradients(parameters(layers), parameters(plain));
      for (const Layers& model : {plain, layers}) descend(parameters(model));
    }
  });
}

TEST_P(EveryLayout, SumsOfUnevenCountsOfTokensGiveTheMeanOverAllOfThem) {
  run([](const Group& world, const DataAxes& axes) {
    const Twins twins(mlp_layers, world, axes, {.reduce = Reduce::Sum});
    // Rank r has r rows in its first microbatch, and 3 in its second.
    const auto rows_of = [](int rank, int number) { return random({number == 0 ? rank : 3, 10}, (2 * rank) + number); };
    Tensors all;
    for (int i = 0; i < 2 * world.size(); ++i) all.push_back(rows_of(i / 2, i % 2));
    const at::Tensor whole = at::cat(all);

    loss_of(twins.plain, whole).backward();
    for (const int number : {0, 1}) {
      (forward(twins.layers, {rows_of(world.rank(), number)})[0].square().sum() / whole.numel()).backward();
    }
    expect_gradients(twins.sharded.parameters(), parameters(twins.plain));
  });
}

TEST_P(EveryLayout, Bfloat16ComputeKeepsWeightsAndSumsInFloat32) {
  run([](const Group& world, const DataAxes& axes) {
    const Layers master = mlp_layers();
    const Layers rounded = mlp_layers();
    for (const Layer& layer : rounded) layer.module().to(at::kBFloat16);
    const Layers layers = mlp_layers();
    const auto sharded = fully_shard(layers, axes, {.compute_dtype = at::kBFloat16});

    int number = 0;
    for (const Accumulation mode : {kUnsharded, kUnsharded, kSharded, kReduced}) {
      const at::Tensor x = batch_of(world, number++);
      sharded.set_accumulation(mode);
      loss_of(layers, x).backward();
      const Tensors terms =
          torch::autograd::grad({loss_of(rounded, x.to(at::kBFloat16))}, local_tensors(parameters(rounded)));
      torch::autograd::backward(local_tensors(parameters(master)), terms);
    }
    reduce_by_hand(parameters(master), world);
    expect_gradients(sharded.parameters(), parameters(master));
    expect_values(sharded.parameters(), parameters(master), /*tolerance=*/0);
    EXPECT_EQ(forward(layers, {batch_of(world)})[0].scalar_type(), at::kBFloat16);
  });
}

TEST_P(EveryLayout, AProductOfBfloat16AddsToTheFloat32GradientUnlessAHookMustSeeIt) {
  run([](const Group& world, const DataAxes& axes) {
    torch::nn::Linear model(torch::nn::LinearOptions(40, 8).bias(false));
    const Layers layers{
        {"linear", {model.ptr(), [&](const Tensors& x) { return Tensors{ops::linear(x[0], model->weight)}; }}}};
    const auto sharded = fully_shard(layers, axes, {.compute_dtype = at::kBFloat16});
    const at::Tensor x = random({50, 40}, 1).to(at::kBFloat16);
    const auto norm_after_backward = [&] {
      model->zero_grad();
      forward(layers, {x})[0].sum().backward();
      return gradient_norm(sharded.parameters(), world);
    };
    const auto exact = x.to(at::kDouble).sum(0).expand({8, 40}).norm().item<double>();
    EXPECT_NEAR(norm_after_backward(), exact, 1e-6 * exact);
    model->weight.register_hook([](const at::Tensor& gradient) { return 2 * gradient; });
    EXPECT_NEAR(norm_after_backward(), 2 * exact, 1e-2 * exact);
  });
}

}  // namespace
}  // namespace braid::test
