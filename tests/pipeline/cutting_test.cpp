// Cutting models into stages, and batches into microbatches.

#include <braid/pipeline/batch.h>
#include <braid/pipeline/split.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"

#include <bit>
#include <random>

namespace braid::test {
namespace {

using ::testing::ElementsAre;

Layers layers_costing(const std::vector<double>& costs) {
  Layers layers;
  for (const double cost : costs) {
    const auto never = []() -> Layer::Body { throw Error("cutting must build no layer"); };
    layers.push_back(Layer::deferred(fmt::format("layers.{}", layers.size()), never).set_cost(cost));
  }
  return layers;
}

std::vector<size_t> lengths(const Stages& stages) {
  std::vector<size_t> all;
  for (const Layers& stage : stages) all.push_back(stage.size());
  return all;
}

TEST(Split, EachPointBeginsAStage) {
  EXPECT_THAT(lengths(split(layers_costing({1, 1, 1, 1, 1, 1}), {"layers.2", "layers.5"})), ElementsAre(2, 3, 1));
}

TEST(Split, RefusesBadPoints) {
  const Layers layers = layers_costing({1, 1, 1});
  EXPECT_THAT([&] { split(layers, {"layer.2"}); }, throws("'layer.2'", "did you mean 'layers.2'"));
  EXPECT_THAT([&] { split(layers, {"layers.2", "layers.1"}); }, throws("'layers.1' must come after 'layers.2'"));
  EXPECT_THAT([&] { split(layers, {"layers.0"}); }, throws("leave out the first layer"));
  EXPECT_THAT([&] { balance(layers, 4); }, throws("3 layers into 4 stages"));
}

TEST(Balance, ACostlyHeadGetsFewerLayers) {
  EXPECT_THAT(lengths(balance(layers_costing({0, 1, 1, 1, 1, 1, 1, 0, 4}), 2)), ElementsAre(6, 3));
}

TEST(Balance, TakesALayersPartsOnlyWhereItCutsBetweenThem) {
  const auto unbuilt = [](const std::string& name, double cost) {
    return Layer::deferred(name, []() -> Layer::Body { throw Error("built"); }).set_cost(cost);
  };
  Layers layers;
  for (const std::string name : {"a", "b", "c"})
    layers.push_back(unbuilt(name, 2).set_parts({unbuilt(name, 1), unbuilt(name + ".end", 1)}));
  for (const Stages& stages : {balance(layers, 2), split(layers, {"b.end"})}) {
    std::string shown;
    for (const Layers& stage : stages) {
      for (const Layer& layer : stage) shown += fmt::format("{}:{} ", layer.name(), layer.cost());
      shown += "| ";
    }
    EXPECT_EQ(shown, "a:2 b:1 | b.end:1 c:2 | ");
  }
}

TEST(Balance, NoOtherCutHasACheaperWorstStage) {
  const auto worst = [](const Stages& stages) {
    double most = 0;
    for (const Layers& stage : stages) {
      double cost = 0;
      for (const Layer& layer : stage) cost += layer.cost();
      most = std::max(most, cost);
    }
    return most;
  };
  std::mt19937 draws(2);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<double> costs(1 + (draws() % 8));
    for (double& cost : costs) cost = static_cast<double>(draws() % 10);
    const Layers layers = layers_costing(costs);
    for (unsigned cuts = 0; cuts < 1U << (layers.size() - 1); ++cuts) {
      std::vector<std::string> points;
      for (size_t i = 1; i < layers.size(); ++i) {
        if (((cuts >> (i - 1)) & 1) != 0) points.push_back(layers[i].name());
      }
      const Stages balanced = balance(layers, std::popcount(cuts) + 1);
      ASSERT_THAT(lengths(balanced),
                  ::testing::AllOf(::testing::SizeIs(points.size() + 1), ::testing::Each(::testing::Gt(0))));
      ASSERT_LE(worst(balanced), worst(split(layers, points))) << "trial " << trial;
    }
  }
}

TEST(Balance, EvensOutRanksThatHaveSeveralStages) {
  const Layers layers = layers_costing({0, 1, 2.4, 1, 2.4, 1, 2.4, 1, 2.4, 1, 2.4, 1, 2.4, 1, 2.4, 1, 2.4, 4.2});
  // With even stages, one rank of the V has 14.4 and the other 17.
  EXPECT_THAT(lengths(balance(layers, 4)), ElementsAre(5, 5, 5, 3));
  const auto in_a_v = lengths(balance(layers, {0, 1, 1, 0}));
  EXPECT_EQ(in_a_v.front(), 6);
  EXPECT_EQ(in_a_v.back(), 3);
  EXPECT_THAT([&] { balance(layers, {0, -1}); }, throws("rank -1", "from 0 to 1"));
}

TEST(Balance, NeverLoadsTheRanksLessEvenlyThanEvenStagesDo) {
  std::mt19937 draws(3);
  int improved = 0;
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<int> placement(3 + (draws() % 6));
    for (int& rank : placement) rank = static_cast<int>(draws() % 2);
    std::vector<double> costs(placement.size() + (draws() % 20));
    for (double& cost : costs) cost = static_cast<double>(draws() % 10);
    const auto gap = [&](const Stages& stages) {
      std::array<double, 2> loads{};
      for (size_t stage = 0; stage < stages.size(); ++stage) {
        for (const Layer& layer : stages[stage]) loads.at(placement[stage]) += layer.cost();
      }
      return std::abs(loads[0] - loads[1]);
    };
    const Layers layers = layers_costing(costs);
    const Stages placed = balance(layers, placement);
    ASSERT_THAT(lengths(placed),
                ::testing::AllOf(::testing::SizeIs(placement.size()), ::testing::Each(::testing::Gt(0))));
    const double even = gap(balance(layers, static_cast<int>(placement.size())));
    ASSERT_LE(gap(placed), even) << "trial " << trial;
    improved += gap(placed) < even ? 1 : 0;
  }
  EXPECT_GT(improved, 30);
}

TEST(SplitBatch, MergingUndoesIt) {
  for (int64_t samples = 1; samples <= 9; ++samples) {
    for (int count = 1; count <= samples; ++count) {
      const Batch batch = {.inputs = {random({samples, 2}, 0), random({3, samples}, 1)},
                           .targets = {at::arange(samples)},
                           .named = {{"table", random({5}, 2)}, {"scale", at::ones({})}}};
      std::vector<Tensors> parts;
      for (const Batch& part : split_batch(batch, count, {.inputs = {0, -1}, .named = {{"table", kReplicate}}})) {
        EXPECT_NEAR(part.targets[0].size(0), static_cast<double>(samples) / count, 0.99);
        EXPECT_TRUE(part.named.at("table").is_same(batch.named.at("table")));
        parts.push_back({part.inputs[0], part.inputs[1], part.targets[0], part.named.at("scale")});
      }
      const Tensors merged = merge_outputs(
          parts, {nullptr, concatenate(1), nullptr, [](const Tensors& all) { return at::stack(all).sum(); }});
      EXPECT_TRUE(merged[0].equal(batch.inputs[0]));
      EXPECT_TRUE(merged[1].equal(batch.inputs[1]));
      EXPECT_TRUE(merged[2].equal(batch.targets[0]));
      EXPECT_EQ(merged[3].item<int>(), count);
    }
  }
}

TEST(SplitBatch, RefusesWhatCannotBeCut) {
  const Batch batch = {.inputs = {at::zeros({4, 2})}, .named = {{"mask", at::zeros({2, 2})}}};
  EXPECT_THAT([&] { split_batch(batch, 2); }, throws("input 'mask' has 2 samples", "kReplicate"));
  EXPECT_THAT([&] { split_batch({.inputs = batch.inputs}, 5); }, throws("4 samples into 5 microbatches"));
  EXPECT_THAT([&] { split_batch({.inputs = batch.inputs}, 2, {.inputs = {2}}); }, throws("input 0 has 2 dimensions"));
}

}  // namespace
}  // namespace braid::test
