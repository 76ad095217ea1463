#include <braid/comm/mesh.h>

#include "tests/comm/backends.h"
#include "tests/helpers/errors.h"

#include <ATen/ATen.h>

#include <future>

namespace braid::test {
namespace {

class Failure : public BackendTest {
 protected:
  /// Expects `call`, on rank 0 of a group "dp" of ranks 0 and 2, to time out while rank 2 stalls.
  static void expect_timeout(const std::function<Future(const Group&)>& call, const char* operation) {
    std::promise<void> over;
    const auto stall = over.get_future().share();
    on(
        3,
        [&](const Group& world) {
          const Group group = world.split(world.rank() % 2, "dp");
          if (world.rank() != 0) return stall.wait();
          EXPECT_THAT([&] { call(group).wait(); },
                      throws<Error>("rank 0 timed out after 1.5 s waiting for rank 2", operation));
          over.set_value();
        },
        1.5);
  }
};
BRAID_ON_EACH_BACKEND(Failure);

TEST_P(Failure, StalledCollectiveNamesRankPeerAndOperation) {
  expect_timeout([](const Group& group) { return group.all_reduce(at::ones({4})); }, "all_reduce #1 of group 'dp'");
}

TEST_P(Failure, StalledReceiveNamesRankPeerAndOperation) {
  expect_timeout([](const Group& group) { return group.recv(at::ones({4}), 1); }, "recv #1 of group 'dp'");
}

TEST_P(Failure, PeerThatLeftIsNoticedWithoutWaitingForTheTimeout) {
  on(2, [](const Group& world) {
    world.barrier().wait();
    if (world.rank() == 1) return;
    const Future future = world.all_reduce(at::ones({4}));
    EXPECT_THAT([&] { future.wait(); }, throws<Error>("rank 0 lost rank 1 in all_reduce #"));
    EXPECT_THAT([&] { future.wait(); }, throws<Error>("rank 0 lost rank 1 in all_reduce #"));
    EXPECT_THROW(world.barrier().wait(), Error);
  });
}

TEST_P(Failure, FirstCauseEndsTheOtherRanks) {
  const auto body = [](const Group& world) {
    if (world.rank() == 2) throw Error("the cause");
    (world.rank() == 0 ? world.barrier() : world.recv(at::ones({1}), 2)).wait();
  };
  EXPECT_THAT([&] { on(3, body); }, throws<Error>("the cause"));
}

TEST_P(Failure, ReceiveThatIsNeverMatchedDoesNotHoldUpTheEnd) {
  EXPECT_NO_THROW(on(2, [](const Group& world) {
    world.recv(at::ones({1}), 1 - world.rank());
    world.barrier().wait();
  }));
}

TEST_P(Failure, RanksInDifferentCollectivesGetAnErrorThatNamesBoth) {
  const auto differ = [](const std::function<Future(const Group&)>& other) {
    return [=] {
      on(3, [&](const Group& world) { (world.rank() != 1 ? world.all_reduce(at::ones({4})) : other(world)).wait(); });
    };
  };
  EXPECT_THAT(
      differ([](const Group& world) { return world.broadcast(at::ones({4}), 0); }),
      throws<Error>("ranks disagree", "#1 of group 'world'", "all_reduce (sum) of 16 bytes", "broadcast (root 0)"));
  EXPECT_THAT(differ([](const Group& world) { return world.all_reduce(at::ones({5})); }),
              throws<Error>("rank 1", "16 bytes", "20 bytes"));
  EXPECT_THAT(differ([](const Group& world) { return world.all_reduce(at::ones({4}), Reduce::Max); }),
              throws<Error>("(sum)", "(max)"));
  EXPECT_THAT(differ([](const Group& world) { return world.all_reduce(at::ones({4}, at::kInt)); }),
              throws<Error>("other dtypes or lengths"));
}

TEST(Gloo, EveryRankLearnsOfAnyRankThatDisagrees) {
  for (const int size : {5, 6}) {
    for (int odd = 0; odd < size; ++odd) {
      on_cluster({std::vector<int>(size), Backend::Gloo}, [&](const Group& world) {
        EXPECT_THAT([&] { world.all_reduce(at::ones({world.rank() == odd ? 5 : 4})).wait(); },
                    throws<Error>("ranks disagree", fmt::format("rank {} ", odd), "16 bytes", "20 bytes"));
      });
    }
  }
}

TEST_P(Failure, AllToAllOfOtherSplitsIsAnError) {
  const auto body = [](const Group& world) {
    const int64_t sent = world.rank() == 0 ? 3 : 2;
    world.all_to_all(at::empty({4}), at::ones({2 + sent}), {2, 2}, {2, sent}).wait();
  };
  EXPECT_THAT([&] { on(2, body); }, throws<Error>("ranks disagree", "8 bytes", "12 bytes"));
}

TEST_P(Failure, ReceiveOfAnotherSizeIsAnError) {
  const auto body = [](const Group& world) {
    (world.rank() == 0 ? world.send(at::ones({3}), 1) : world.recv(at::ones({4}), 0)).wait();
  };
  EXPECT_THAT([&] { on(2, body); }, throws<Error>("recv #1", "16 bytes", "12 bytes"));
}

TEST(Group, RefusesBadArgumentsAndStaysUsable) {
  on_ranks(2, [](const Group& world) {
    const auto four = at::ones({4});
    EXPECT_THAT([&] { world.all_reduce({four, at::Tensor()}); }, throws("all_reduce", "tensor 1 is undefined"));
    EXPECT_THAT([&] { world.all_reduce(four.to_sparse()); }, throws("sparse"));
    EXPECT_THAT([&] { world.all_reduce(four.to(at::kBool)); }, throws("Bool", "Convert"));
    EXPECT_THAT([&] { world.all_reduce(four.to(at::kLong), Reduce::Mean); }, throws("mean", "Long"));
    EXPECT_THAT([&] { world.all_reduce(at::empty({4}, at::kMeta)); }, throws("meta", "CPU"));
    EXPECT_THAT([&] { world.all_gather(four, four); }, throws("has 4 elements", "2 ranks x 4 = 8"));
    EXPECT_THAT([&] { world.all_gather({four, four}, four); }, throws("2 whole tensors for 1 parts"));
    EXPECT_THAT([&] { world.reduce_scatter(at::ones({2}, at::kInt), four); }, throws("Float", "Int"));
    EXPECT_THAT([&] { world.all_to_all(four, four, {}, {1, 2}); }, throws("4 rows", "[1, 2]"));
    EXPECT_THAT([&] { world.broadcast(four, 2); }, throws("no rank 2", "0 to 1"));
    EXPECT_THAT([&] { world.send(four, world.rank()); }, throws("own peer"));
    world.all_reduce(four).wait();
    EXPECT_TRUE(four.equal(at::full({4}, 2.0)));
  });
}

TEST(Mesh, RefusesBadShapesAndAxes) {
  EXPECT_THAT([] { Mesh(Group(), {{"pp", 2}, {"dp", 3}}); }, throws("pp 2 x dp 3 = 6 ranks", "has 1"));
  EXPECT_THAT([] { Mesh(Group(), {{"pp", -1}, {"dp", -1}}); }, throws("'pp' has size -1"));
  EXPECT_THAT([] { Mesh(Group(), {{"dp", 1}, {"dp", 1}}); }, throws("two axes named 'dp'"));
  const Mesh mesh(Group(), {{"pp", 1}, {"shard", 1}});
  EXPECT_THAT([&] { mesh["shards"]; }, throws("no axis 'shards'", "did you mean 'shard'"));
  EXPECT_THAT(([&] { mesh[{"shard", "pp"}]; }), throws("order: pp, shard"));
}

}  // namespace
}  // namespace braid::test
