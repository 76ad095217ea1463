#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/simulator.h>

#include "tests/helpers/errors.h"

#include <gmock/gmock.h>

#include <string>
#include <utility>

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

TEST(Compile, PlacesTransfersAnewIfBlockingOnesWouldDeadlock) {
  // Rank 1 posts its receive of a gradient before it has sent what that gradient is of.
  const Schedule early = parse_csv(
      "0F0,0SEND_F0,0RECV_B0,0B0\n"
      "1RECV_B0,1RECV_F0,1F0,1SEND_F0,1B0,1SEND_B0\n"
      "2RECV_F0,2F0,2B0,2SEND_B0",
      "test");
  EXPECT_EQ(to_csv(compile(early)), compiled_csv("0F0,0B0\n1F0,1B0\n2F0,2B0"));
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

/// Each SEND as early, and each RECV as late, as it can be.
Schedule with_eager_sends(Schedule schedule) {
  const std::vector<int> placement = schedule.placement();
  for (int rank = 0; auto& actions : schedule.ranks) {
    for (const Action& action : std::exchange(actions, {})) {
      const int stage = action.stage;
      const Kind kind = action.kind;
      const auto transfer = [&](int peer, Kind which) {
        if (peer >= 0 && peer < std::ssize(placement) && placement[peer] != rank)
          actions.push_back({stage, which, action.microbatch});
      };
      const bool forward = kind == Kind::Forward;
      if (kind != Kind::Weight)
        transfer(forward ? stage - 1 : stage + 1, forward ? Kind::RecvForward : Kind::RecvBackward);
      actions.push_back(action);
      if (kind != Kind::Weight)
        transfer(forward ? stage + 1 : stage - 1, forward ? Kind::SendForward : Kind::SendBackward);
    }
    ++rank;
  }
  return schedule;
}

TEST(Compile, PlacesTransfersAnewIfRanksEachSendBeforeTheyReceive) {
  for (const char* name : {"1F1B", "Interleaved1F1B"}) {
    for (const int ranks : {2, 4}) {
      const Schedule plain = generate(name, {ranks, 8});
      const Schedule eager = with_eager_sends(plain);
      EXPECT_THAT([&] { check(eager); }, test::throws("would deadlock"));
      EXPECT_EQ(compile(eager), compile(plain));
      EXPECT_EQ(parse_csv(to_csv(eager), "test"), plain);
    }
  }
}

TEST(Compile, KeepsTransfersThatAreSafe) {
  EXPECT_EQ(compiled_csv("0F0,0F1,0SEND_F0,0SEND_F1\n1RECV_F0,1F0,1RECV_F1,1F1"),
            "0UNSHARD,0F0,0F1,0SEND_F0,0SEND_F1,0RESHARD\n1RECV_F0,1UNSHARD,1F0,1RECV_F1,1F1,1RESHARD\n");
}

TEST(Compile, RefusesADeadlockThatNoPlacementOfTransfersCures) {
  const Schedule stuck =
      with_eager_sends({{parse_csv("0F0,0B0,0F1,0B1", "test").ranks[0], generate("GPipe", {2, 2}).ranks[1]}});
  EXPECT_THAT([&] { compile(stuck); }, test::throws("deadlock", "rank 0 waits at 0B0", "rank 1 waits at 1F1"));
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
