// Mixed precision and exact sums do not depend on the kind of data parallelism.

#include <braid/braid.h>

#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {
namespace {

enum class Kind : uint8_t { Alone, Replicated, Sharded };

/// The weights after three steps of SGD on four microbatches, of which each rank of `group` takes its share.
Layers trained_in(const Precision& precision, Kind kind, const Group& group) {
  const Layers layers = tied_model(2, /*deferred=*/true);
  Pipeline pipeline({layers}, "1F1B", 4 / group.size(), Group(), squared_error);
  set_precision(layers, precision);
  std::optional<DataParallel<>> replicas;
  if (kind == Kind::Replicated) replicas.emplace(layers, group, DataParallelOptions{.reduce = Reduce::Sum});
  if (kind == Kind::Sharded) fully_shard(layers, group, {.reduce = Reduce::Sum});
  torch::optim::SGD optimizer(local_tensors(parameters(layers)), 0.02);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    pipeline.step(part_of(random_batch(step), group), {.loss = StepOptions::Loss::Sum});
    if (precision.exact_terms > 0) round_exact_gradients(parameters(layers), group);
    optimizer.step();
  }
  Layers plain = tied_model(2);
  gather_model(layers, plain, group);
  return plain;
}

TEST(Precision, ExactSumsHaveTheSameBitsAloneReplicatedAndSharded) {
  on_ranks(2, [](const Group& world) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) {
      const Precision precision{.compute_dtype = dtype, .exact_terms = 8};
      const Parameters alone = parameters(trained_in(precision, Kind::Alone, Group()));
      expect_values(alone, parameters(trained_in({}, Kind::Alone, Group())), dtype == at::kFloat ? 1e-5 : 3e-2);
      for (const Kind kind : {Kind::Replicated, Kind::Sharded}) {
        expect_values(parameters(trained_in(precision, kind, world)), alone, /*tolerance=*/0);
      }
    }
  });
}

TEST(Precision, MasterWeightsGetTheGradientsOfACastModel) {
  on_ranks(2, [](const Group& world) {
    MlpStack net(2);
    const Layers layers = net->as_layers();
    set_precision(layers, {.compute_dtype = at::kBFloat16});
    const DataParallel model(layers, world);
    torch::optim::SGD optimizer(local_tensors(model.parameters()), 0.5);
    for (int step = 0; step < 2; ++step) {
      MlpStack cast(2);
      gather_model(layers, cast, world);
      cast->to(at::kBFloat16);
      const at::Tensor x = random_batch(step).inputs[0];
      cast(x.to(at::kBFloat16)).to(at::kFloat).square().mean().backward();
      net->zero_grad();
      forward(layers, {x})[0].to(at::kFloat).square().mean().backward();
      EXPECT_EQ(model.parameters()[0].local().grad().scalar_type(), at::kFloat);
      expect_gradients(model.parameters(), parameters(*cast), /*tolerance=*/0);
      optimizer.step();
    }
    EXPECT_THAT([&] { net(random_batch(0).inputs[0].to(at::kBFloat16)); },
                throws<c10::Error>("through the braid::Layer"));
    net->zero_grad();
    forward({layers[0]}, random_batch(0).inputs)[0].sum().backward();
    EXPECT_FALSE(layers[1].parameters()[0].local().grad().defined());
    std::ostringstream file;
    EXPECT_THAT([&] { torch::save(net, file); }, throws("gather_model"));
    EXPECT_THAT([&] { torch::optim::SGD(net->parameters(), 0.1).step(); }, throws<c10::Error>("local_tensors"));
  });
}

/// One weight that two layers share, and that a hook can be put on.
struct TwiceUsed {
  TwiceUsed(const Precision& precision, bool recomputes) {
    linear->weight.set_data(0.15 * random({40, 40}, 0));
    const auto use = [linear = linear](const Tensors& x) { return Tensors{ops::linear(x[0], linear->weight).tanh()}; };
    layers = {{"first", {linear.ptr(), use}}, {"second", {linear.ptr(), use}}};
    if (recomputes) recompute(layers);
    set_precision(layers, precision);
  }

  at::Tensor loss() const { return forward(layers, {at::linspace(-1, 1, 2000).view({50, 40})})[0].sum(at::kFloat); }

  torch::nn::Linear linear{torch::nn::LinearOptions(40, 40).bias(false)};
  Layers layers;
};

TEST(Precision, AHookOnAWeightChangesTheMasterWeightsGradient) {
  on_ranks(2, [](const Group& world) {
    const auto mask = [](const at::Tensor& gradient) { return gradient.triu(); };
    const TwiceUsed plain({}, /*recomputes=*/false);
    plain.linear->weight.register_hook(mask);
    (2 * plain.loss()).backward();
    for (const Kind kind : {Kind::Alone, Kind::Replicated, Kind::Sharded}) {
      for (const bool recomputes : {false, true}) {
        SCOPED_TRACE(fmt::format("kind {}, recomputes {}", fmt::underlying(kind), recomputes));
        const TwiceUsed model({.compute_dtype = at::kBFloat16}, recomputes);
        std::optional<DataParallel<>> replicas;
        if (kind == Kind::Replicated) replicas.emplace(model.layers, world);
        if (kind == Kind::Sharded) fully_shard(model.layers, world);
        int calls = 0;
        model.linear->weight.register_hook([&](const at::Tensor& gradient) {
          ++calls;
          return mask(gradient);
        });
        for (int microbatch = 0; microbatch < 2; ++microbatch) model.loss().backward();
        EXPECT_EQ(calls, 2);
        expect_gradients(parameters(model.layers), parameters(plain.layers), /*tolerance=*/3e-2);
      }
    }
  });
}

TEST(Precision, AutogradGradReturnsAWeightsGradientAndAddsNothing) {
  const TwiceUsed plain({}, /*recomputes=*/false);
  plain.loss().backward();
  const at::Tensor expected = plain.linear->weight.grad();
  for (const Precision& precision : {Precision{.compute_dtype = at::kBFloat16}, Precision{.exact_terms = 2}}) {
    const TwiceUsed model(precision, /*recomputes=*/false);
    const at::Tensor found = torch::autograd::grad({model.loss()}, {model.linear->weight})[0];
    EXPECT_LT((found - expected).norm().item<double>(), 3e-2 * expected.norm().item<double>());
    EXPECT_FALSE(parameters(model.layers)[0].local().grad().defined());
  }
}

TEST(Precision, APipelineHidesTheOtherRanksMasterWeights) {
  on_ranks(2, [](const Group& world) {
    const Layers layers = MlpStack(2)->as_layers();
    set_precision(layers, {.compute_dtype = at::kBFloat16});
    Pipeline(balance(layers, 2), "ZB-H1", 2, world, [](const Tensors& y, const Tensors&) {
      return y[0].mean();
    }).step(random_batch(0));
    EXPECT_THAT([&] { layers[1 - world.rank()].parameters()[0].local().sum(); }, throws<c10::Error>("another rank"));
    EXPECT_EQ(State().add(parameters(layers)).entries().size(), layers[world.rank()].parameters().size());
  });
}

TEST(Precision, RefusesAMeanOfExactSumsAndASecondPrecision) {
  const Layers layers = tied_model(1);
  set_precision(layers, {.exact_terms = 4});
  EXPECT_THAT([&] { const DataParallel model(layers, Group()); }, throws("Reduce::Sum"));
  EXPECT_THAT([&] { fully_shard(layers, Group()); }, throws("Reduce::Sum"));
  EXPECT_THAT([&] { set_precision(layers, {.compute_dtype = at::kBFloat16}); },
              throws("first.weight", "another precision"));
}

}  // namespace
}  // namespace braid::test
