// Reduce, gather, scatter and the uneven all-gather.

#include <braid/comm/counter.h>

#include "comm/shm/plan.h"
#include "tests/comm/backends.h"
#include "tests/helpers/errors.h"

#include <ATen/ATen.h>

#include <future>
#include <random>

namespace braid::test {
namespace {

/// Small whole numbers, which every dtype holds and sums exactly.
at::Tensor numbered(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return at::arange(c10::multiply_integers(shape), at::kInt).mul_(7).remainder_(31).to(type).view(shape);
}

/// A copy of `tensor` whose elements are not adjacent.
at::Tensor with_gaps(const at::Tensor& tensor) { return at::stack({tensor, tensor}, -1).select(-1, 0); }

class Rooted : public BackendTest {};
BRAID_ON_EACH_BACKEND(Rooted);

TEST_P(Rooted, ReduceChangesOnlyTheRoot) {
  for (const int ranks : {1, 2, 4}) {
    on(ranks, [&](const Group& world) {
      int root = 0;
      for (const auto type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong, at::kByte}) {
        for (const auto reduce : {Reduce::Sum, Reduce::Mean, Reduce::Max}) {
          if (reduce == Reduce::Mean && !at::isFloatingType(type)) continue;
          root = (root + 1) % ranks;
          SCOPED_TRACE(testing::Message() << type << " " << to_string(reduce) << " to " << root << " of " << ranks);
          const auto all = numbered({ranks, 601}, type);
          const auto own = all[world.rank()].clone();
          const auto sum = all.sum(0, false, at::kDouble);
          const auto reduced = reduce == Reduce::Max ? all.amax(0) : reduce == Reduce::Sum ? sum : sum / ranks;
          world.reduce(own, root, reduce).wait();
          EXPECT_TRUE(own.equal(world.rank() == root ? reduced.to(type) : all[world.rank()]));
        }
      }
    });
  }
}

TEST_P(Rooted, ListsOfAnyDtypesAndStridesGoToEveryRootAndBack) {
  for (const int ranks : {1, 3}) {
    on(ranks, [&](const Group& world) {
      const Tensors alls = {numbered({ranks, 3}, at::kByte), numbered({ranks, 2, 5}), numbered({ranks, 0}),
                            numbered({ranks}, at::kLong)};
      for (int root = 0; root < ranks; ++root) {
        const bool is_root = world.rank() == root;
        Tensors wholes, parts, returned, sums;
        for (const at::Tensor& all : alls) {
          wholes.push_back(with_gaps(at::zeros_like(all)));
          parts.push_back(with_gaps(all[world.rank()]));
          returned.push_back(with_gaps(at::zeros_like(all[0])));
          sums.push_back(with_gaps(all[world.rank()]));
        }
        const Future gathered = world.gather(wholes, parts, root);
        const Future scattered = world.scatter(returned, is_root ? alls : Tensors(), root);
        Future::all({world.reduce(sums, root), scattered, gathered}).wait();
        for (size_t i = 0; i < alls.size(); ++i) {
          EXPECT_TRUE(wholes[i].equal(is_root ? alls[i] : at::zeros_like(alls[i])));
          EXPECT_TRUE(returned[i].equal(parts[i]));
          EXPECT_TRUE(sums[i].equal(is_root ? alls[i].sum(0).to(alls[i].dtype()) : parts[i]));
        }
      }
    });
  }
}

TEST_P(Rooted, TensorsLargerThanAnyBufferMayBeTheirWholesOwnSlice) {
  const auto all = numbered({3, 700'001});
  on(3, [&](const Group& world) {
    const auto whole = at::zeros_like(all);
    const auto own = whole[world.rank()];
    world.scatter(own, world.rank() == 1 ? whole.copy_(all) : at::Tensor(), 1).wait();
    EXPECT_TRUE(own.equal(all[world.rank()]));
    world.gather(whole, own, 2).wait();
    EXPECT_EQ(whole.equal(all), world.rank() != 0);
    world.all_gather_uneven(whole, world.rank() == 2 ? whole : whole.slice(0, 0, 0), {0, 0, 3}).wait();
    EXPECT_TRUE(whole.equal(all));
    world.reduce(whole, 2).wait();
    EXPECT_TRUE(whole.equal(world.rank() == 2 ? all * 3 : all));
  });
}

TEST_P(Rooted, UnevenAllGatherIsTheConcatenation) {
  for (const int ranks : {1, 3, 4}) {
    on(ranks, [&](const Group& world) {
      std::mt19937 generator(ranks);
      for (int round = 0; round < 8; ++round) {
        std::vector<int64_t> rows(ranks);
        for (int64_t& count : rows) count = round == 0 ? 0 : static_cast<int64_t>(generator() % 3 * (generator() % 9));
        const int64_t total = std::accumulate(rows.begin(), rows.end(), int64_t{0});
        const Tensors alls = {numbered({total}, at::kBool), numbered({total, 2, 3}), numbered({total, 0})};
        Tensors wholes, parts;
        for (const at::Tensor& all : alls) {
          wholes.push_back(with_gaps(at::zeros_like(all)));
          parts.push_back(with_gaps(all.split_with_sizes(rows)[world.rank()]));
        }
        world.all_gather_uneven(wholes, parts, rows).wait();
        for (size_t i = 0; i < alls.size(); ++i) EXPECT_TRUE(wholes[i].equal(alls[i]));

        const Tensors each = world.all_gather_uneven(parts[1].requires_grad_());
        ASSERT_EQ(std::ssize(each), ranks);
        for (int rank = 0; rank < ranks; ++rank) EXPECT_TRUE(each[rank].equal(alls[1].split_with_sizes(rows)[rank]));
        EXPECT_FALSE(each[0].requires_grad());
      }
    });
  }
}

TEST_P(Rooted, ARankWithoutRowsNeedNotKnowTheirShape) {
  on(2, [](const Group& world) {
    const auto rows = numbered({2, 3}, at::kLong);
    const Tensors each = world.all_gather_uneven(world.rank() == 0 ? at::empty({0}) : rows);
    EXPECT_EQ(each[0].sizes(), at::IntArrayRef({0, 3}));
    EXPECT_TRUE(at::cat(each).equal(rows));
    EXPECT_EQ(at::cat(world.all_gather_uneven(at::empty({0}))).numel(), 0);
  });
}

TEST_P(Rooted, RanksThatDisagreeGetAnError) {
  const auto differ = [](const std::function<Future(const Group&, int odd)>& call) {
    return [=] { on(3, [&](const Group& world) { call(world, world.rank() == 2 ? 1 : 0).wait(); }); };
  };
  EXPECT_THAT(differ([](const Group& world, int odd) { return world.reduce(at::ones({4}), odd); }),
              throws<Error>("ranks disagree", "reduce (sum) (root 0)", "reduce (sum) (root 1)"));
  EXPECT_THAT(differ([](const Group& world, int odd) { return world.gather(at::ones({6}), at::ones({2 + odd}), 0); }),
              throws<Error>("gather #1", "8 bytes", "12 bytes"));
  EXPECT_THAT(differ([](const Group& world, int odd) {
                return world.scatter(at::ones({2}, odd ? at::kInt : at::kFloat), at::ones({6}), 1);
              }),
              throws<Error>("scatter #1", "other dtypes"));
  EXPECT_THAT(differ([](const Group& world, int odd) {
                return world.all_gather_uneven(at::ones({3}), at::ones({1}), {1 + odd, 1 - odd, 1});
              }),
              throws<Error>("all_gather_uneven #1", "other dtypes or lengths"));
}

TEST_P(Rooted, AStalledRootIsNamedWithTheOperation) {
  std::promise<void> over;
  const auto body = [&](const Group& world) {
    if (world.rank() == 1) return over.get_future().wait();
    EXPECT_THAT([&] { world.scatter(at::ones({1}), {}, 1).wait(); }, throws<Error>("rank 1 in scatter #1"));
    over.set_value();
  };
  on(2, body, 1);
}

TEST(RootedCalls, RefuseBadArgumentsAndAreCounted) {
  on_ranks(2, [](const Group& world) {
    const auto two = at::ones({2});
    const auto four = at::ones({4});
    EXPECT_THAT([&] { world.reduce(two, -1); }, throws("reduce", "no rank -1"));
    EXPECT_THAT([&] { world.gather({}, two, world.rank()); }, throws("gather", "0 whole tensors for 1 parts"));
    EXPECT_THAT([&] { world.scatter(two, two, world.rank()); }, throws("scatter", "2 ranks x 2 = 4"));
    EXPECT_THAT([&] { world.all_gather_uneven(four, two, {4}); }, throws("rows is [4]", "2 ranks"));
    EXPECT_THAT([&] { world.all_gather_uneven(four, two, {1, 3}); }, throws("input 0 has 2 rows"));
    EXPECT_THAT([&] { world.all_gather_uneven(two, two, {2, 2}); }, throws("shape [2]", "must have [4]"));
    EXPECT_THAT([&] { world.all_gather_uneven(two[0]); }, throws("scalar"));
    EXPECT_THAT([&] { world.all_gather_uneven(at::ones({1, 2 + world.rank()})); },
                throws("rank 0 of group 'world' has Float [1, 2]", "rank 1 has Float [1, 3]"));

    const CommCounter counter;
    world.gather(four, two, 0).wait();
    world.scatter(two, four, 0).wait();
    world.reduce(two, 0).wait();
    world.all_gather_uneven(at::ones({1 + world.rank()}));
    EXPECT_EQ(counter.total().count, 4);
    EXPECT_EQ(counter.bytes("world", Operation::Gather), world.rank() == 0 ? 16 : 8);
    EXPECT_EQ(counter.bytes("world", Operation::Scatter), world.rank() == 0 ? 16 : 8);
    EXPECT_EQ(counter.bytes("world", Operation::Reduce), 8);
    EXPECT_EQ(counter.bytes("world", Operation::AllGatherUneven), 12);
  });
}

TEST(RootedCalls, ARankSendsItsPartToTheRootAlone) {
  for (const Operation operation : {Operation::Gather, Operation::Reduce}) {
    const auto steps = detail::shm::plan({.operation = operation, .inputs = {at::ones({5})}, .peer = 2}, 1, 4);
    ASSERT_EQ(steps.size(), 1);
    for (const auto& stream : steps[0].outgoing) EXPECT_EQ(stream.runs.size(), stream.peer == 2 ? 1 : 0);
    for (const auto& stream : steps[0].incoming) EXPECT_TRUE(stream.runs.empty());
  }
}

}  // namespace
}  // namespace braid::test
