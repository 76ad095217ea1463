#include "monitor/diagnosis.h"

#include <gmock/gmock.h>

namespace braid::detail {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

/// Ranks that have all begun 5 collectives of one group, on two hosts.
Evidence evidence_of(int ranks, Alarm alarm) {
  Evidence evidence{.alarm = std::move(alarm), .timeout = 3};
  for (int rank = 0; rank < ranks; ++rank) {
    evidence.hosts.push_back(rank % 2);
    evidence.ranks[rank] = {.host = rank % 2 == 0 ? "even" : "odd", .position = "step 9", .entered = {{"g", 5}}};
  }
  return evidence;
}

void wait_in_collective(Status& status) { status.wait = {"barrier #6", "g", status.entered["g"] = 6}; }

TEST(Diagnose, FollowsTheWaitsToTheRankThatWaitsForNobody) {
  Evidence evidence = evidence_of(4, {Alarm::Kind::Timeout, 0});
  wait_in_collective(evidence.ranks[0]);
  wait_in_collective(evidence.ranks[2]);
  evidence.ranks[1].wait = {.operation = "recv #2", .peer = 3};
  const Diagnosis diagnosis = diagnose(evidence);
  EXPECT_EQ(diagnosis.rank, 3);
  EXPECT_THAT(diagnosis.message(),
              AllOf(HasSubstr("rank 3 has stalled"), HasSubstr("host 'odd', in step 9"),
                    HasSubstr("rank 0 for ranks 1, 3 in barrier #6"), HasSubstr("rank 1 for rank 3")));
}

TEST(Diagnose, NamesACircle) {
  Evidence evidence = evidence_of(3, {Alarm::Kind::Timeout, 0});
  for (const auto& [rank, peer] : {std::pair(0, 1), {1, 2}, {2, 1}}) evidence.ranks[rank].wait = {"recv", "", 1, peer};
  EXPECT_THAT(diagnose(evidence).headline, HasSubstr("ranks 1, 2 wait for each other"));
}

TEST(Diagnose, CallsADeathOutOfMemoryOnlyIfItsOwnHostHasKilled) {
  Evidence evidence = evidence_of(4, {Alarm::Kind::Death, 3});
  evidence.ranks[0].oom = true;
  EXPECT_EQ(diagnose(evidence).headline, "rank 3 has died");
  evidence.ranks[1].oom = true;
  EXPECT_THAT(diagnose(evidence).headline, HasSubstr("out of memory"));
}

TEST(Diagnose, StaysShortInALargeJob) {
  Evidence evidence = evidence_of(16'384, {Alarm::Kind::Timeout, 5});
  for (auto& [rank, status] : evidence.ranks) {
    if (rank < 16'000) wait_in_collective(status);
  }
  const Diagnosis diagnosis = diagnose(evidence);
  EXPECT_EQ(diagnosis.rank, 16'000);
  EXPECT_LT(diagnosis.message().size(), 1000U);
}

TEST(Record, KeepsTheLastOperationsAndTheWait) {
  Record record;
  const auto group = record.add_group("key", "dp");
  for (int i = 0; i < 100; ++i) record.begin(group, "barrier");
  const Record::Entry receive = record.begin(group, "recv", 4);
  record.set_step(3);
  record.set_action("1F2");
  {
    const Record::Waiting waiting(record, receive);
    EXPECT_EQ(record.status().wait.peer, 4);
  }
  const Status status = record.status();
  EXPECT_EQ(status.position, "step 3, action 1F2");
  EXPECT_THAT(status.recent, ::testing::ElementsAre(HasSubstr("#99"), HasSubstr("#100"), "recv #1 of group 'dp'"));
  EXPECT_EQ(status.entered.at("key"), 100U);
  EXPECT_EQ(status.wait.operation, "");
}

}  // namespace
}  // namespace braid::detail
