#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/simulator.h>

#include "tests/support/errors.h"

#include <gmock/gmock.h>

#include <string>

namespace braid::schedule {
namespace {

std::string compiled_csv(const char* csv) { return to_csv(compile(parse_csv(csv, "test"))); }

TEST(Compile, AddsTransfersAndSharding) {
  EXPECT_EQ(compiled_csv("0F0,0B0\n1F0,1B0"),
            "0UNSHARD,0F0,0SEND_F0,0RECV_B0,0B0,0REDUCE_GRAD,0RESHARD\n"
            "1RECV_F0,1UNSHARD,1F0,1B0,1SEND_B0,1REDUCE_GRAD,1RESHARD\n");
}

TEST(Compile, AddsNoTransferWithinARankAndNoReductionWithoutGradients) {
  EXPECT_EQ(compiled_csv("0F0,1F0"), "0UNSHARD,0F0,0RESHARD,1UNSHARD,1F0,1RESHARD\n");
}

TEST(Compile, AddsOnlyWhatIsMissing) {
  EXPECT_EQ(compiled_csv("0UNSHARD,0F0,0RESHARD,0UNSHARD,0B0"),
            "0UNSHARD,0F0,0RESHARD,0UNSHARD,0B0,0REDUCE_GRAD,0RESHARD\n");
  EXPECT_EQ(compiled_csv("0F0,0W0,0RESHARD"), "0UNSHARD,0F0,0W0,0REDUCE_GRAD,0RESHARD\n");
  EXPECT_EQ(compiled_csv("0UNSHARD,0F0,0B0,0REDUCE_GRAD"), "0UNSHARD,0F0,0B0,0REDUCE_GRAD,0RESHARD\n");
  for (const std::string& name : names()) {
    const Schedule once = compile(generate(name, {3, 5}));
    EXPECT_EQ(compile(once), once) << name;
  }
}

TEST(Compile, PostsReceivesInTimeForTransfersToOverlapCompute) {
  const Schedule schedule = generate("GPipe", {4, 8});
  const StageCosts slow_links{.transfer = 0.5};
  EXPECT_EQ(simulate(compile(schedule), {slow_links}).step_time, simulate(schedule, {slow_links}).step_time);
}

TEST(Compile, RefusesADeadlock) {
  const Schedule backwards{{{{1, Kind::Forward, 0}, {0, Kind::Forward, 0}}}};
  EXPECT_THAT([&] { compile(backwards); }, test::throws("deadlock"));
}

TEST(ForwardOnly, KeepsTheForwardsWhereTheyAre) {
  EXPECT_EQ(to_csv(forward_only(compile(generate("ZBVZeroBubble", {2, 1})))), "0F0,3F0\n1F0,2F0\n");
}

}  // namespace
}  // namespace braid::schedule
