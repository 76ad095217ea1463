#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/simulator.h>

#include "tests/helpers/errors.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <functional>
#include <string>

namespace braid::schedule {
namespace {

using test::throws;
using ::testing::ElementsAre;

/// Visits the shapes with up to 7 ranks, 4 stages a rank if the schedule takes any number, and 3p + 2 microbatches.
void for_each_shape(const std::string& name, const std::function<void(const Shape&)>& visit) {
  const bool any_number = name == "LoopedBFS" || name.starts_with("Interleaved");
  const int usual = generate(name, {}).stages();
  for (int p = 1; p <= 7; ++p) {
    for (int v = any_number ? 1 : usual; v <= (any_number ? 4 : usual); ++v) {
      for (int m = 1; m <= (3 * p) + 2; ++m) {
        SCOPED_TRACE(fmt::format("{} with {} ranks, {} stages a rank, {} microbatches", name, p, v, m));
        visit({p, m, v});
      }
    }
  }
}

/// For one model, whose share on each rank costs `share` however many stages it is cut into.
Simulation simulate_model(const std::string& name, const Shape& shape, const StageCosts& share = {}) {
  const double v = shape.stages_per_rank;
  return simulate(generate(name, shape), {{share.forward / v, share.input / v, share.weight / v, 0, 1 / v}});
}

/// Expects each rank to be idle for `bubble(p, v, costs)`, with at least `rounds` whole rounds of p microbatches.
void expect_bubble(const std::string& name, int rounds, const std::vector<StageCosts>& all_costs,
                   const std::function<double(double, double, const StageCosts&)>& bubble) {
  for_each_shape(name, [&](const Shape& shape) {
    if (shape.microbatches % shape.ranks != 0 || shape.microbatches < rounds * shape.ranks) return;
    for (const StageCosts& costs : all_costs) {
      const Simulation run = simulate_model(name, shape, costs);
      EXPECT_NEAR(run.step_time - run.ranks[0].busy, bubble(shape.ranks, shape.stages_per_rank, costs), 1e-9);
    }
  });
}

const std::vector<StageCosts> kUsualCosts = {{1, 1, 1}, {4, 5, 3}, {2, 3, 1}};

class EveryGenerator : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Named, EveryGenerator, ::testing::ValuesIn(names()));

TEST_P(EveryGenerator, CompilesAtEveryShapeWithoutLosingTime) {
  for_each_shape(GetParam(), [](const Shape& shape) {
    const Schedule schedule = generate(GetParam(), shape);
    EXPECT_EQ(schedule.ranks.size(), shape.ranks);
    EXPECT_EQ(schedule.stages(), shape.ranks * shape.stages_per_rank);
    EXPECT_EQ(schedule.microbatches(), shape.microbatches);
    EXPECT_TRUE(schedule.trains());
    EXPECT_EQ(simulate(compile(schedule), {{3, 5, 2}}).step_time, simulate(schedule, {{3, 5, 2}}).step_time);
    EXPECT_FALSE(compile(forward_only(schedule)).trains());
  });
}

// So a parameter's gradient is summed in the same order under every schedule.
TEST_P(EveryGenerator, AccumulatesGradientsInMicrobatchOrder) {
  for_each_shape(GetParam(), [](const Shape& shape) {
    const Schedule schedule = generate(GetParam(), shape);
    std::vector<int> next(schedule.stages());
    for (const auto& actions : schedule.ranks) {
      for (const Action& action : actions) {
        if (action.kind != Kind::Backward && action.kind != Kind::Weight) continue;
        ASSERT_EQ(action.microbatch, next[action.stage]++);
      }
    }
  });
}

TEST(Generators, PlaceStagesInALoopOrAV) {
  EXPECT_THAT(generate("1f1b", {3, 4}).placement(), ElementsAre(0, 1, 2));
  EXPECT_THAT(generate("interleaved1f1b", {2, 4}).placement(), ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(generate("LOOPEDBFS", {2, 4, 3}).placement(), ElementsAre(0, 1, 0, 1, 0, 1));
  for (const char* name : {"ZBVZeroBubble", "DualPipeV", "V-Half"}) {
    EXPECT_THAT(generate(name, {3, 4}).placement(), ElementsAre(0, 1, 2, 2, 1, 0));
  }
}

TEST(Generators, UnsplitBubblesFollowThePublishedFormula) {
  for (const char* name : {"GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS"}) {
    expect_bubble(name, 1, kUsualCosts, [](double p, double v, const StageCosts& c) {
      return (p - 1) * (c.forward + c.input + c.weight) / v;
    });
  }
}

TEST(Generators, DeferredWeightsTakeTwiceTheirCostOutOfTheBubble) {
  for (const char* name : {"ZB-H1", "InterleavedZeroBubble"}) {
    expect_bubble(name, 1, kUsualCosts, [](double p, double v, const StageCosts& c) {
      return (p - 1) * (c.forward + c.input - c.weight) / v;
    });
  }
}

TEST(Generators, ZeroBubbleVsWaitOnlyForTheFirstForward) {
  for (const char* name : {"ZBVZeroBubble", "DualPipeV"}) {
    expect_bubble(name, 2, {StageCosts{}},
                  [](double p, double v, const StageCosts& c) { return (p - 1) * c.forward / v; });
  }
}

TEST(Generators, VHalfHasAtMostHalfTheBubbleOf1F1B) {
  for (int p = 1; p <= 12; ++p) {
    for (const int m : {2 * p, (3 * p) + 1, 8 * p}) {
      const Simulation run = simulate_model("V-Half", {p, m, 2});
      EXPECT_LE(run.step_time - run.ranks[0].busy, 3.0 * (p - 1) / 2) << p << " ranks, " << m << " microbatches";
    }
  }
}

TEST(Generators, PeakActivationsKeepToTheirBounds) {
  const auto expect_peak = [](const std::string& name, double (*bound)(int p)) {
    for_each_shape(name, [&](const Shape& shape) {
      const double peak = simulate_model(name, shape).peak_activations;
      EXPECT_LE(peak, bound(shape.ranks));
      EXPECT_TRUE(shape.microbatches < 2 * shape.ranks || peak == bound(shape.ranks)) << peak;
    });
  };
  for (const char* name : {"1F1B", "ZB-H1", "ZBVZeroBubble"}) expect_peak(name, [](int p) -> double { return p; });
  expect_peak("DualPipeV", [](int p) { return p + 0.5; });
  expect_peak("V-Half", [](int p) -> double { return (p + 2) >> 1; });
  EXPECT_EQ(simulate_model("GPipe", {4, 50, 1}).peak_activations, 50);
  EXPECT_EQ(simulate_model("LoopedBFS", {4, 50, 2}).peak_activations, 50);
  EXPECT_EQ(simulate_model("Interleaved1F1B", {4, 48, 2}).peak_activations, 5.5);
  EXPECT_EQ(simulate_model("InterleavedZeroBubble", {4, 48, 2}).peak_activations, 4);
}

TEST(Generators, RefuseImpossibleRequests) {
  EXPECT_THAT([] { generate("1f2b", {}); }, throws("unknown schedule '1f2b'", "did you mean '1F1B'"));
  EXPECT_THAT([] { generate("GPipe", {0, 4}); }, throws("at least 1 rank"));
  EXPECT_THAT([] { generate("GPipe", {2, 0}); }, throws("1 microbatch"));
  EXPECT_THAT([] { generate("LoopedBFS", {2, 4, -1}); }, throws("1 stage a rank", "-1"));
  EXPECT_THAT([] { generate("1F1B", {2, 4, 2}); }, throws("stages_per_rank = 1, not 2", "Interleaved1F1B"));
  EXPECT_THAT([] { generate("V-Half", {2, 4, 3}); }, throws("stages_per_rank = 2, not 3"));
  EXPECT_THAT([] { generate("LoopedBFS", {2'000'000'000, 2'000'000'000, 2'000'000'000}); },
              throws("beyond the limits"));
}

}  // namespace
}  // namespace braid::schedule
