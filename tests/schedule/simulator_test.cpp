#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/simulator.h>

#include "tests/helpers/errors.h"

#include <gmock/gmock.h>

#include <limits>

namespace braid::schedule {
namespace {

using test::throws;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(Simulator, TimesEachActionFromItsStagesCosts) {
  const Simulation run = simulate(parse_csv("0F0,0B0\n1F0,1I0,1W0", "test"), {{1, 2, 3, 0.5, 10}, {4, 5, 6, 99, 20}});
  EXPECT_THAT(run.ranks[0].actions, ElementsAre(FieldsAre(Action{0, Kind::Forward, 0}, 0, 1),
                                                FieldsAre(Action{0, Kind::Backward, 0}, 11, 16)));
  EXPECT_THAT(run.ranks[1].actions.back(), FieldsAre(Action{1, Kind::Weight, 0}, 10.5, 16.5));
  EXPECT_EQ(run.step_time, 16.5);
  EXPECT_DOUBLE_EQ(run.bubble_share, 12.0 / 33);
  EXPECT_EQ(run.ranks[0].peak_activations, 10);
  EXPECT_EQ(run.peak_activations, 20);
}

TEST(Simulator, KeepsAnActivationUntilItsWeightGradient) {
  EXPECT_EQ(simulate(parse_csv("0F0,0I0,0F1,0W0,0B1,0F2,0B2", "test")).peak_activations, 2);
  EXPECT_EQ(simulate(parse_csv("0F0,0F1,0F2", "test")).peak_activations, 1);
}

TEST(Simulator, PricesALoneWeightActionAsAWholeBackward) {
  EXPECT_EQ(simulate(parse_csv("0F0,0W0", "test"), {{1, 2, 4}}).step_time, 7);
}

TEST(Simulator, QueuesTransfersBetweenRanksAndNotWithinOne) {
  const StageCosts slow_links{.transfer = 5};
  EXPECT_EQ(simulate(compile(parse_csv("0F0,0F1\n1F0,1F1", "test")), {slow_links}).step_time, 12);
  EXPECT_EQ(simulate(compile(parse_csv("0F0,1F0", "test")), {slow_links}).step_time, 2);
}

TEST(Simulator, StartsATransferOnlyWhenBothEndsHavePostedIt) {
  const Schedule late = parse_csv("0F0,0SEND_F0,0F1,0SEND_F1\n1RECV_F0,1F0,1RECV_F1,1F1", "test");
  EXPECT_EQ(simulate(late, {{.transfer = 0.5}}).step_time, 4);
}

TEST(Simulator, RefusesBadCosts) {
  const Schedule schedule = generate("GPipe", {3, 2});
  EXPECT_THAT([&] { simulate(schedule, std::vector<StageCosts>(2)); }, throws("2 stages", "has 3"));
  EXPECT_THAT([&] { simulate(schedule, {{.weight = -1}}); }, throws("-1"));
  EXPECT_THAT([&] { simulate(schedule, {{.input = std::numeric_limits<double>::quiet_NaN()}}); }, throws("nan"));
  EXPECT_THAT([&] { simulate(schedule, {{.forward = 1e308}}); }, throws("too large"));
  EXPECT_EQ(simulate(schedule, {{0, 0, 0}}).bubble_share, 0);
}

}  // namespace
}  // namespace braid::schedule
