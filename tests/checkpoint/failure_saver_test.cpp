// Four ranks hold two shards, twice. A lost rank stops taking part, and keeps its saver until the others have ended.

#include <braid/checkpoint/failure_saver.h>
#include <braid/checkpoint/safetensors.h>
#include <braid/comm/mesh.h>

#include "checkpoint/series.h"
#include "checkpoint/staging.h"
#include "nn/parameter_state.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/temp_folder.h"

#include <latch>
#include <set>
#include <thread>

namespace braid::test {
namespace {

class SavingAtFailure : public ::testing::Test {
 protected:
  using Update = std::function<void()>;

  /// Each rank takes two steps, which add 1 to the weights, and then calls `end`, which may take a third.
  void run(const std::function<void(int rank, const Update& update)>& end, const std::set<int>& lost) {
    std::latch ended(4);
    const auto prepare = [this](detail::Session& session) { sessions[session.rank] = &session; };
    on_cluster({.hosts = std::vector<int>(4), .prepare = prepare}, [&](const Group& world) {
      const Mesh mesh(world, {{"replicate", 2}, {"shard", 2}});
      Parameters weights;
      for (const char* name : {"a", "b", "c"}) {
        detail::keep_box(weights.emplace_back(at::zeros({2, 3}), name), at::zeros({1, 3}), 0, mesh["shard"].rank());
      }
      int64_t step = 0;
      Checkpoints checkpoints(folder / "run", world);
      FailureSaver saver(
          checkpoints, mesh["replicate"], step,
          [&] { return State().add(weights).add("step", step).annotate("note", "kept").set_provisional(provisional); },
          [this](const std::string& sentence) { reports.push_back(sentence); });
      const Update update = [&] {
        saver.update(step + 1, [&] {
          for (const Parameter& weight : weights) weight.local().add_(1);
          ++step;
        });
      };
      update();
      update();
      if (lost.contains(world.rank())) {
        end(world.rank(), update);
      } else {
        EXPECT_THROW(saver.run([&] {
          end(world.rank(), update);
          throw Error("a rank is lost");
        }),
                     Error);
      }
      ended.arrive_and_wait();
    });
  }

  void expect_only(int64_t step) const {
    const std::filesystem::path saved = Checkpoints::folder(folder / "run", step);
    ASSERT_THAT(detail::entries_of(folder / "run"), ::testing::ElementsAre(saved));
    EXPECT_THAT(reports, ::testing::ElementsAre(::testing::EndsWith(saved.string())));
    TensorStore store(saved);
    for (const char* name : {"a", "b", "c", "step"}) EXPECT_TRUE(store.whole(name).eq(step).all().item<bool>()) << name;
    EXPECT_EQ(read_annotations(saved).at("note"), "kept");
  }

  TempFolder folder;
  bool provisional = false;
  std::array<detail::Session*, 4> sessions{};
  std::vector<std::string> reports;
};

TEST_F(SavingAtFailure, NeedsOneSurvivorOfEachShardAndNotRankZero) {
  run([](int /*rank*/, const Update& /*update*/) {}, {0, 3});
  expect_only(2);
}

TEST_F(SavingAtFailure, RemovesOldCheckpointsUnlessTheStateIsProvisional) {
  using Steps = std::vector<int64_t>;
  for (const bool is_provisional : {false, true}) {
    provisional = is_provisional;
    remove_all(folder / "run");
    Checkpoints earlier(folder / "run", Group());
    for (int64_t step : {0, 1}) earlier.save(State().add("step", step), step);
    run([](int /*rank*/, const Update& /*update*/) {}, {0});
    EXPECT_EQ(Checkpoints::steps(folder / "run"), (provisional ? Steps{2, 1, 0} : Steps{2, 1}));
  }
}

TEST_F(SavingAtFailure, SavesNothingIfAShardIsLost) {
  run([](int /*rank*/, const Update& /*update*/) {}, {1, 3});
  EXPECT_THAT(detail::entries_of(folder / "run"), ::testing::IsEmpty());
  EXPECT_THAT(reports, ::testing::ElementsAre(::testing::HasSubstr("do not hold the whole state")));
}

TEST_F(SavingAtFailure, KeepsTheOldStepIfARankIsLostBeforeTheUpdate) {
  run(
      [&](int rank, const Update& update) {
        if (rank == 3) return;
        sessions[rank]->aborted = true;
        update();
      },
      {3});
  expect_only(2);
}

TEST_F(SavingAtFailure, ARankThatHasMissedTheUpdateMakesItAlone) {
  run(
      [&](int rank, const Update& update) {
        // Rank 1 gives up inside the barrier, which the others pass later. No other survivor has its shard.
        if (rank == 1) sessions[rank]->aborted = true;
        if (rank != 1) std::this_thread::sleep_for(std::chrono::milliseconds(500));
        update();
      },
      {3});
  expect_only(3);
}

TEST_F(SavingAtFailure, AUsageErrorSavesNothing) {
  run([](int /*rank*/, const Update& /*update*/) { throw UsageError("bad input"); }, {});
  EXPECT_THAT(detail::entries_of(folder / "run"), ::testing::IsEmpty());
  EXPECT_THAT(reports, ::testing::IsEmpty());
}

TEST(FailureSaver, RefusesReplicasWithOtherStates) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    Checkpoints checkpoints(folder / "run", world);
    const auto state = [&] { return State().add(per_rank("seed", world), at::zeros({1})); };
    EXPECT_THAT([&] { FailureSaver(checkpoints, world, 0, state); }, throws("rank 1", "per_rank"));
  });
}

TEST(Staging, OnlyTheLastPartToFinishCommitsAndNoneAfterItIsClosed) {
  const TempFolder folder;
  const detail::Staging staging(folder / "staging");
  create_directory(folder / "staging");
  for (int parts = 1; parts <= 7; ++parts) {
    for (int done = 1; done <= parts; ++done) {
      const int part = (done + 2) % parts;
      EXPECT_TRUE(staging.claim(parts, part));
      EXPECT_FALSE(staging.claim(parts, part));
      EXPECT_EQ(staging.finish(parts, part, parts, "", 0600), done == parts);
    }
  }
  EXPECT_TRUE(staging.close());
  EXPECT_THAT([&] { staging.claim(8, 0); }, throws<Error>("cannot create"));
}

}  // namespace
}  // namespace braid::test
