#include <braid/schedule/check.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>

#include "tests/helpers/errors.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <string>
#include <utility>

namespace braid::schedule {
namespace {

using test::throws;

auto checking(const char* csv) {
  return [csv] { parse_csv(csv, "test"); };
}

TEST(Check, NamesAMissingAction) {
  EXPECT_THAT(checking("0F0,0F1,0B0,0B1\n1F0,1B0,1B1"), throws("rank 1: 1F1 is missing"));
  EXPECT_THAT(checking("0F0,0B0\n1F0"), throws("rank 1: 1B0 is missing"));
  EXPECT_THAT(checking("0F0,0I0\n1F0,1B0"), throws("rank 0: 0W0 is missing"));
  EXPECT_THAT(checking("0F0,0B0\n1F0,1W0"), throws("rank 1: 1I0 is missing"));
  EXPECT_THAT(checking("0F0,0SEND_F0\n1F0"), throws("rank 1: 1RECV_F0 is missing", "every transfer, or none"));
  EXPECT_THAT(checking("0F0\n2F0"), throws("no rank has stage 1"));
}

TEST(Check, NamesARepeatedAction) {
  EXPECT_THAT(checking("0F0,0F0"), throws("rank 0: 0F0 is repeated"));
  EXPECT_THAT(checking("0F0,0B0,0W0"), throws("rank 0: 0W0 repeats"));
  EXPECT_THAT(checking("0F0\n1F0,0B0"), throws("rank 1: 0B0", "on rank 0"));
  EXPECT_THAT(checking("0UNSHARD,0UNSHARD,0F0"), throws("0UNSHARD is repeated"));
  EXPECT_THAT(checking("0F0,0B0,0REDUCE_GRAD,0REDUCE_GRAD"), throws("0REDUCE_GRAD is repeated"));
}

TEST(Check, NamesAMisorderedAction) {
  EXPECT_THAT(checking("0B0,0F0"), throws("rank 0: 0B0 is misordered", "after 0F0"));
  EXPECT_THAT(checking("0F0,0W0,0I0"), throws("0W0 is misordered", "after 0I0"));
  EXPECT_THAT(checking("0SEND_F0,0F0\n1RECV_F0,1F0"), throws("0SEND_F0 is misordered"));
  EXPECT_THAT(checking("0F0,0SEND_F0\n1F0,1RECV_F0"), throws("rank 1: 1F0 is misordered", "after 1RECV_F0"));
  EXPECT_THAT(checking("0F0,0UNSHARD"), throws("0F0 is misordered", "UNSHARD"));
  EXPECT_THAT(checking("0F0,0RESHARD,0B0"), throws("0B0 is misordered", "UNSHARD"));
  EXPECT_THAT(checking("0F0,0I0,0REDUCE_GRAD,0W0"), throws("0REDUCE_GRAD is misordered"));
}

TEST(Check, NamesAnActionThatHasNoPlace) {
  EXPECT_THAT(checking("0RECV_F0,0F0"), throws("0RECV_F0 has no stage at its other end"));
  EXPECT_THAT(checking("0F0,0SEND_F0,1RECV_F0,1F0"), throws("0SEND_F0", "same rank"));
  EXPECT_THAT(checking("0F0,0SEND_F0,0RECV_B0\n1RECV_F0,1F0"), throws("0RECV_B0", "no backward"));
  EXPECT_THAT(checking("0F0,0REDUCE_GRAD"), throws("0REDUCE_GRAD", "no backward"));
  EXPECT_THAT(checking("0F"), throws("0F needs a microbatch"));
  EXPECT_THAT(checking("0UNSHARD1"), throws("takes no microbatch"));
  EXPECT_THAT([] { check({}); }, throws("no compute actions"));
  EXPECT_THAT([] { check({{{{0, Kind::Forward, 0}}, {}}}); }, throws("rank 1 has no actions"));
  EXPECT_THAT([] { check({{{{-1, Kind::Forward, 0}}}}); }, throws("negative stage"));
}

TEST(Check, SpellsOutADeadlock) {
  EXPECT_THAT(checking("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1"),
              throws("deadlock", "rank 0 waits at 0B0 for 1B0", "rank 1 waits at 1F1 for 0F1"));
  EXPECT_THAT(checking("1F0,0F0"), throws("rank 0 waits at 1F0 for 0F0, which comes later on rank 0"));
  EXPECT_THAT(checking("0F0,0RECV_B0,0B0,0SEND_F0\n1RECV_F0,1F0,1B0,1SEND_B0"), throws("deadlock", "rank 0", "rank 1"));
}

TEST(Check, AssumesThatSendsBlockAndHaveNoTags) {
  Schedule crossing = parse_csv(
      "0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
      "1RECV_F0,1F0,1B0,1RECV_F1,1SEND_B0,1F1,1B1,1SEND_B1",
      "test");
  std::swap(crossing.ranks[1][3], crossing.ranks[1][4]);
  EXPECT_THAT([&] { check(crossing); }, throws("rank 1: 1SEND_B0 would deadlock", "0SEND_F1 on rank 0"));
  EXPECT_THAT(checking("0F0,0SEND_F0,0F1,0SEND_F1\n1RECV_F1,1RECV_F0,1F0,1F1"),
              throws("rank 1: 1RECV_F1 is misordered", "meets 0SEND_F0"));
}

TEST(Check, AcceptsWhatCanRun) {
  EXPECT_NO_THROW(checking("0F0,0F1,0W0,0B1\n1F1,1F0,1I0,1B1,1W0")());
  EXPECT_NO_THROW(checking("0UNSHARD,0F0,0RESHARD,0UNSHARD,0B0,0RESHARD,0REDUCE_GRAD")());
}

TEST(Check, NoticesAnyLostOrDoubledAction) {
  const Schedule valid = compile(generate("DualPipeV", {2, 5}));
  for (size_t rank = 0; rank < valid.ranks.size(); ++rank) {
    for (int position = 0; const Action& action : valid.ranks[rank]) {
      Schedule doubled = valid;
      doubled.ranks[rank].insert(doubled.ranks[rank].begin() + position, action);
      EXPECT_THAT([&] { check(doubled); }, throws(to_string(action)));
      Schedule lost = valid;
      lost.ranks[rank].erase(lost.ranks[rank].begin() + position++);
      if (action.microbatch < 0 || (action.stage == 0 && action.kind == Kind::Input)) continue;  // these are optional
      EXPECT_THAT([&] { check(lost); }, throws("is missing"));
    }
  }
}

/// A second reading of the rules, which shares no code with the checker: it moves named values between ranks.
class LiteralRun {
 public:
  explicit LiteralRun(const Schedule& schedule)
      : placement_(schedule.placement()), last_(schedule.stages() - 1), held_(schedule.ranks.size()) {
    for (const auto& actions : schedule.ranks) lists_.emplace_back(actions.begin(), actions.end());
  }

  bool completes() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < static_cast<int>(lists_.size()); ++rank) {
        for (; !lists_[rank].empty() && run(rank, lists_[rank].front()); lists_[rank].pop_front()) moved = true;
      }
      for (auto& [ends, sends] : queues_) {
        const auto other = queues_.find({ends.second, ends.first});
        if (sends.empty() || other == queues_.end() || other->second.empty()) continue;
        if ("receive " + sends.front() != other->second.front()) continue;
        held_[ends.second].insert(sends.front());
        sends.pop_front();
        other->second.pop_front();
        moved = true;
      }
    }
    return std::ranges::all_of(lists_, [](const auto& list) { return list.empty(); });
  }

 private:
  bool run(int rank, const Action& action) {
    const int stage = action.stage;
    const auto value = [&](int maker, Kind kind) { return to_string(Action{maker, kind, action.microbatch}); };
    const auto holds = [&](int maker, Kind kind) { return held_[rank].contains(value(maker, kind)); };
    const auto make = [&](Kind kind) { return held_[rank].insert(value(stage, kind)).second; };
    const auto post = [&](int peer, const std::string& what) {
      queues_[{rank, placement_[peer]}].push_back(what);
      return true;
    };
    switch (action.kind) {
      case Kind::Forward:
        return (stage == 0 || holds(stage - 1, Kind::Forward)) && make(Kind::Forward);
      case Kind::Backward:
      case Kind::Input:
        return holds(stage, Kind::Forward) && (stage == last_ || holds(stage + 1, Kind::Input)) && make(Kind::Input);
      case Kind::Weight:
        return holds(stage, Kind::Input);
      case Kind::SendForward:
        return holds(stage, Kind::Forward) && post(stage + 1, value(stage, Kind::Forward));
      case Kind::SendBackward:
        return holds(stage, Kind::Input) && post(stage - 1, value(stage, Kind::Input));
      case Kind::RecvForward:
        return post(stage - 1, "receive " + value(stage - 1, Kind::Forward));
      default:
        return post(stage + 1, "receive " + value(stage + 1, Kind::Input));
    }
  }

  std::vector<int> placement_;
  int last_;
  std::vector<std::deque<Action>> lists_;
  std::vector<std::set<std::string>> held_;
  std::map<std::pair<int, int>, std::deque<std::string>> queues_;
};

TEST(Check, AgreesWithALiteralRunOnShuffledSchedules) {
  std::mt19937 random(1);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  constexpr int kTrials = 1500;
  int accepted = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    Schedule schedule = compile(generate(names()[below(names().size())], {2 + below(2), 1 + below(4)}));
    for (auto& actions : schedule.ranks) {
      std::erase_if(actions, [](const Action& action) { return action.microbatch < 0; });
      const int at = below(actions.size() - 1);
      if (below(3) > 0) std::swap(actions[at], actions[std::min<size_t>(at + 1 + below(2), actions.size() - 1)]);
    }
    if (LiteralRun(schedule).completes()) {
      ++accepted;
      ASSERT_NO_THROW(check(schedule)) << to_csv(schedule);
    } else {
      ASSERT_THROW(check(schedule), UsageError) << to_csv(schedule);
    }
  }
  EXPECT_GT(accepted, kTrials / 10);
  EXPECT_LT(accepted, kTrials * 9 / 10);
}

}  // namespace
}  // namespace braid::schedule
