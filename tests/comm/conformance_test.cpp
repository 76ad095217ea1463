#include <braid/comm/counter.h>
#include <braid/comm/mesh.h>

#include "tests/comm/backends.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>

#include <future>
#include <random>

namespace braid::test {
namespace {

constexpr std::array kReducibleTypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kLong, at::kByte};

/// More floats than any ring or socket buffer holds, and not a round number.
constexpr int64_t kManyFloats = 2'500'001;

/// Small whole numbers that depend on `seed` and the position. Every dtype holds them, and their sums, exactly.
at::Tensor pattern(int64_t seed, int64_t length, at::ScalarType type = at::kFloat) {
  return (at::arange(length, at::kInt) + (7 * seed)).remainder_(23 + (seed % 7)).to(type);
}

/// The patterns of seeds 0 to `ranks` - 1, as rows.
at::Tensor patterns(int ranks, int64_t length, at::ScalarType type = at::kFloat) {
  Tensors rows;
  for (int rank = 0; rank < ranks; ++rank) rows.push_back(pattern(rank, length, type));
  return at::stack(rows);
}

at::Tensor reduce_rows(const at::Tensor& rows, Reduce reduce = Reduce::Sum) {
  if (reduce == Reduce::Max) return rows.amax(0);
  if (reduce == Reduce::Min) return rows.amin(0);
  const auto sum = rows.sum(0, false, at::kDouble);
  return (reduce == Reduce::Mean ? sum / rows.size(0) : sum).to(rows.scalar_type());
}

class Conformance : public BackendTest {};
BRAID_ON_EACH_BACKEND(Conformance);

TEST_P(Conformance, ReducesEveryTypeInEveryWay) {
  for (const int ranks : {1, 2, 3}) {
    on(ranks, [&](const Group& world) {
      EXPECT_EQ(world.backend(), ranks == 1                   ? Backend::Auto
                                 : GetParam() == Backend::Shm ? Backend::Shm
                                                              : Backend::Gloo);
      for (const auto type : kReducibleTypes) {
        for (const auto reduce : {Reduce::Sum, Reduce::Mean, Reduce::Max, Reduce::Min}) {
          if (reduce == Reduce::Mean && !at::isFloatingType(type)) continue;
          SCOPED_TRACE(testing::Message() << type << " " << to_string(reduce) << " on " << ranks);
          const auto all = patterns(ranks, 601L * ranks, type);
          const auto whole = all[world.rank()].clone();
          const auto part = at::empty({601}, type);
          world.reduce_scatter(part, whole, reduce).wait();
          EXPECT_TRUE(part.equal(reduce_rows(all, reduce).chunk(ranks)[world.rank()]));
          EXPECT_TRUE(whole.equal(all[world.rank()]));
          world.all_reduce(whole, reduce).wait();
          EXPECT_TRUE(whole.equal(reduce_rows(all, reduce)));
        }
      }
    });
  }
}

TEST_P(Conformance, AveragingReduceScatterGivesTheMeanAndNotTheSum) {
  on(4, [](const Group& world) {
    const auto mean = at::empty({2});
    world.reduce_scatter(mean, at::full({8}, world.rank() + 1.0), Reduce::Mean).wait();
    EXPECT_TRUE(mean.equal(at::full({2}, 2.5)));
  });
}

TEST_P(Conformance, SumsShortFloatsInFloat) {
  on(3, [](const Group& world) {
    // In bfloat16, 256 + 1 is 256.
    const auto value = at::full({40}, world.rank() == 0 ? 256 : 1, at::kBFloat16);
    world.all_reduce(value).wait();
    EXPECT_TRUE(value.eq(258).all().item<bool>());
  });
}

TEST_P(Conformance, NotANumberOnAnyRankSurvivesEveryReduction) {
  on(3, [](const Group& world) {
    for (const auto reduce : {Reduce::Sum, Reduce::Mean, Reduce::Max, Reduce::Min}) {
      for (const auto type : {at::kFloat, at::kDouble}) {
        const auto all = patterns(3, 12, type) - 15;
        all.diagonal().fill_(NAN);
        all[1][3] = -INFINITY;
        const auto values = all[world.rank()].clone();
        world.all_reduce(values, reduce).wait();
        EXPECT_TRUE(values.allclose(reduce_rows(all, reduce), 0, 0, /*equal_nan=*/true)) << to_string(reduce) << values;
      }
    }
  });
}

TEST_P(Conformance, HandlesEmptyOddAndLargeSizes) {
  for (const int ranks : {2, 3, 5}) {
    on(ranks, [&](const Group& world) {
      for (const int64_t length : {0L, 1L, 17L, 4099L, kManyFloats / ranks / (ranks - 1)}) {
        SCOPED_TRACE(testing::Message() << length << " on " << ranks);
        const auto all = patterns(ranks, length);
        const auto mine = all[world.rank()].clone();
        const auto gathered = at::empty_like(all);
        world.all_gather(gathered, mine).wait();
        EXPECT_TRUE(gathered.equal(all));

        const auto part = at::empty({length});
        world.reduce_scatter(part, gathered).wait();
        EXPECT_TRUE(part.equal(mine * ranks));
        world.broadcast(part, ranks - 1).wait();
        EXPECT_TRUE(part.equal(all[ranks - 1] * ranks));
        world.all_reduce(mine).wait();
        EXPECT_TRUE(mine.equal(reduce_rows(all)));
      }
    });
  }
}

TEST_P(Conformance, AnAllGatherCastsItsInputs) {
  on(3, [](const Group& world) {
    const Tensors all{patterns(3, 30'001, at::kFloat) / 3, patterns(3, 5, at::kBFloat16),
                      patterns(3, 2, at::kFloat) / 3};
    const Tensors wholes{at::empty_like(all[0], at::kBFloat16), at::empty_like(all[1], at::kFloat),
                         at::empty_like(all[2])};
    Tensors parts;
    for (const at::Tensor& whole : all) parts.push_back(whole[world.rank()].clone());
    world.all_gather(wholes, parts).wait();
    for (size_t i = 0; i < all.size(); ++i) EXPECT_TRUE(wholes[i].equal(all[i].to(wholes[i].dtype()))) << i;
  });
}

TEST_P(Conformance, TakesListsOfMixedTypesAndLengths) {
  on(3, [](const Group& world) {
    const std::vector<std::pair<int64_t, at::ScalarType>> kinds{
        {3, at::kByte}, {0, at::kFloat}, {5, at::kDouble}, {30'001, at::kBFloat16}, {1, at::kFloat}, {7, at::kLong}};
    Tensors expected;
    Tensors parts;
    Tensors wholes;
    for (const auto& [length, type] : kinds) {
      expected.push_back(patterns(3, length, type));
      parts.push_back(expected.back()[world.rank()].clone());
      wholes.push_back(at::empty_like(expected.back()));
    }
    world.all_gather(wholes, parts).wait();
    for (size_t i = 0; i < kinds.size(); ++i) EXPECT_TRUE(wholes[i].equal(expected[i])) << i;
    world.reduce_scatter(parts, wholes).wait();
    for (size_t i = 0; i < kinds.size(); ++i) EXPECT_TRUE(parts[i].equal(expected[i][world.rank()] * 3)) << i;
    world.all_reduce(parts, Reduce::Max).wait();
    for (size_t i = 0; i < kinds.size(); ++i) EXPECT_TRUE(parts[i].equal(expected[i].amax(0) * 3)) << i;
    if (world.rank() != 1)
      for (const auto& whole : wholes) whole.zero_();
    world.broadcast(wholes, 1).wait();
    for (size_t i = 0; i < kinds.size(); ++i) EXPECT_TRUE(wholes[i].equal(expected[i])) << i;
    world.all_reduce({}).wait();
  });
}

TEST_P(Conformance, MovesTypesThatItCannotReduce) {
  on(2, [](const Group& world) {
    for (const auto type : {at::kBool, at::kChar, at::kShort, at::kComplexFloat}) {
      const auto all = patterns(2, 37, type);
      const auto gathered = at::empty_like(all);
      world.all_gather(gathered, all[world.rank()]).wait();
      EXPECT_TRUE(gathered.equal(all)) << type;
    }
  });
}

TEST_P(Conformance, WorksInPlaceOnARanksOwnSlice) {
  for (const int ranks : {1, 2, 3}) {
    on(ranks, [&](const Group& world) {
      const auto all = patterns(ranks, 300'007);
      const auto buffer = at::zeros_like(all);
      const auto mine = buffer[world.rank()].copy_(all[world.rank()]);
      world.all_gather(buffer, mine).wait();
      EXPECT_TRUE(buffer.equal(all));
      world.reduce_scatter(mine, buffer).wait();
      EXPECT_TRUE(mine.equal(all[world.rank()] * ranks));
    });
  }
}

TEST_P(Conformance, TakesScalarsStridedTensorsAndParameters) {
  on(2, [](const Group& world) {
    const auto scalar = at::scalar_tensor(world.rank() + 1.0).requires_grad_();
    const auto matrix = pattern(world.rank(), 12).view({3, 4});
    world.all_reduce({scalar, matrix.select(1, 2)}).wait();
    EXPECT_EQ(scalar.item<float>(), 3);
    EXPECT_TRUE(scalar.is_leaf());
    const auto expected = pattern(world.rank(), 12).view({3, 4});
    expected.select(1, 2).copy_(reduce_rows(patterns(2, 12)).view({3, 4}).select(1, 2));
    EXPECT_TRUE(matrix.equal(expected));

    const auto columns = at::empty({5, 2});
    world.all_gather(columns.t(), at::full({1}, world.rank() + 0.5).expand({5})).wait();
    EXPECT_TRUE(columns.equal(at::tensor({0.5F, 1.5F}).expand({5, 2})));
  });
}

TEST_P(Conformance, GivesEveryRankTheSameBits) {
  on(4, [](const Group& world) {
    for (const int64_t length : {11, 100'003}) {
      const auto sum = at::randn({length}, at::detail::createCPUGenerator(world.rank() + 1));
      const auto sums = at::empty({4, length});
      world.all_reduce(sum).wait();
      world.all_gather(sums, sum).wait();
      EXPECT_TRUE(sums.equal(sum.expand_as(sums)));
    }
  });
}

TEST_P(Conformance, ExchangesEqualAndUnevenParts) {
  on(3, [](const Group& world) {
    const auto all = patterns(3, 12, at::kLong).view({3, 3, 4});
    const auto in_place = all[world.rank()].clone();
    world.all_to_all(in_place, in_place).wait();
    EXPECT_TRUE(in_place.equal(all.select(1, world.rank())));

    const auto rows = [](int from, int to) -> int64_t { return from == 1 ? 0 : (from + to) % 3; };
    const auto block = [&](int from, int to) {
      return pattern((3 * from) + to, rows(from, to) * 5).view({rows(from, to), 5});
    };
    Tensors sent;
    Tensors expected;
    std::vector<int64_t> input_splits;
    std::vector<int64_t> output_splits;
    for (int peer = 0; peer < 3; ++peer) {
      input_splits.push_back(sent.emplace_back(block(world.rank(), peer)).size(0));
      output_splits.push_back(expected.emplace_back(block(peer, world.rank())).size(0));
    }
    const auto output = at::empty_like(at::cat(expected));
    world.all_to_all(output, at::cat(sent), output_splits, input_splits).wait();
    EXPECT_TRUE(output.equal(at::cat(expected)));
  });
}

TEST_P(Conformance, BarrierHoldsEveryRankUntilTheLastArrives) {
  std::atomic<int> arrivals = 0;
  on(4, [&](const Group& world) {
    for (int round = 1; round <= 20; ++round) {
      ++arrivals;
      world.barrier().wait();
      EXPECT_GE(arrivals, 4 * round);
    }
  });
}

TEST_P(Conformance, MatchesSendsAndReceivesInOrder) {
  on(2, [](const Group& world) {
    const std::vector<int64_t> lengths{5, 5, 0, kManyFloats, 5, 1};
    const int peer = 1 - world.rank();
    std::vector<Future> futures;
    Tensors received;
    for (int i = 0; i < std::ssize(lengths); ++i)
      futures.push_back(world.send(pattern(i + (9 * peer), lengths[i]), peer));
    world.barrier().wait();
    for (const int64_t length : lengths)
      futures.push_back(world.recv(received.emplace_back(at::empty({length})), peer));
    Future::all({futures.rbegin(), futures.rend()}).wait();
    for (int i = 0; i < std::ssize(lengths); ++i)
      EXPECT_TRUE(received[i].equal(pattern(i + (9 * world.rank()), lengths[i]))) << i;
  });
}

TEST_P(Conformance, APendingReceiveHoldsUpNoCollective) {
  on(
      8,
      [](const Group& world) {
        const at::Tensor received = at::zeros({1});
        const Future receiving = world.recv(received, (world.rank() + 3) % 8);
        const at::Tensor all = at::empty({8});
        world.all_to_all(all, at::full({8}, world.rank(), at::kFloat)).wait();
        world.send(at::full({1}, world.rank(), at::kFloat), (world.rank() + 5) % 8).wait();
        receiving.wait();
        EXPECT_TRUE(all.equal(at::arange(8.)));
        EXPECT_EQ(received.item<int>(), (world.rank() + 3) % 8);
      },
      /*timeout=*/20);
}

TEST_P(Conformance, FinishesOperationsThatNobodyWaitsFor) {
  std::promise<void> finished;
  on(2, [&](const Group& world) {
    if (world.rank() == 0) {
      world.all_reduce(at::ones({kManyFloats}));
      ASSERT_EQ(finished.get_future().wait_for(std::chrono::seconds(60)), std::future_status::ready);
      world.send(pattern(1, kManyFloats), 1);
      return;
    }
    const auto tensor = at::ones({kManyFloats});
    world.all_reduce(tensor).wait();
    finished.set_value();
    EXPECT_TRUE(tensor.eq(2).all().item<bool>());
    world.recv(tensor, 0).wait();
    EXPECT_TRUE(tensor.equal(pattern(1, kManyFloats)));
  });
}

TEST_P(Conformance, RunsARandomMixOnSeveralGroupsWaitedForInAnyOrder) {
  on(4, [](const Group& world) {
    const Mesh mesh(world, {{"a", 2}, {"b", 2}});
    const std::array groups{world, mesh["a"], mesh["b"]};
    std::mt19937 shared(7);
    std::vector<std::function<void()>> checks;
    for (int i = 0; i < 120; ++i) {
      const Group& group = groups.at(shared() % groups.size());
      const int size = group.size();
      const auto length = static_cast<int64_t>(shared() % (1U << (shared() % 17)));
      const auto all = patterns(size, length * size) + i;
      const auto mine = all[group.rank()].clone();
      const auto expect = [&](const Future& future, const at::Tensor& result, const at::Tensor& expected) {
        checks.emplace_back([=] {
          future.wait();
          EXPECT_TRUE(result.equal(expected)) << "operation " << i;
        });
      };
      const auto kind = shared() % 5;
      const auto output = kind == 1 ? at::empty_like(all) : at::empty({kind == 2 ? length : length * size});
      const int before = (group.rank() + size - 1) % size;
      if (kind == 0) expect(group.all_reduce(mine), mine, reduce_rows(all));
      if (kind == 1) expect(group.all_gather(output, mine), output, all);
      if (kind == 2)
        expect(group.reduce_scatter(output, mine), output, reduce_rows(all).view({size, length})[group.rank()]);
      if (kind == 3) expect(group.broadcast(mine, i % size), mine, all[i % size]);
      if (kind == 4) {
        group.send(mine, (group.rank() + 1) % size);
        expect(group.recv(output, before), output, all[before]);
      }
    }
    std::shuffle(checks.begin(), checks.end(), std::mt19937(world.rank()));
    for (const auto& check : checks) check();
  });
}

TEST_P(Conformance, SplitsIntoUnevenGroupsAndGathersText) {
  on(5, [](const Group& world) {
    const auto text = [](int rank) { return std::string(static_cast<size_t>(rank), '\0') + (rank == 0 ? "" : "x"); };
    const Group group = world.split(world.rank() == 2 ? -1 : 4, "most");
    EXPECT_EQ(group.name(), "most");
    const std::vector most{text(0), text(1), text(3), text(4)};
    EXPECT_EQ(group.all_gather_text(text(world.rank())), world.rank() == 2 ? std::vector{text(2)} : most);
    const Group half = group.split(group.rank() % 2, "half");
    EXPECT_EQ(half.all_gather_text(text(world.rank())).back(), text(std::array{3, 4, 2, 3, 4}.at(world.rank())));
  });
}

TEST_P(Conformance, MeshGroupsRanksAlongItsAxes) {
  on(6, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 3}, {"dp", 1}, {"tp", 2}});
    const auto members = [&](const Group& group) {
      std::string all;
      for (const auto& text : group.all_gather_text(std::to_string(world.rank()))) all += text;
      return all;
    };
    EXPECT_EQ(mesh["pp"].rank(), world.rank() / 2);
    EXPECT_EQ(members(mesh["pp"]), world.rank() % 2 == 0 ? "024" : "135");
    EXPECT_EQ(members(mesh["dp"]), std::to_string(world.rank()));
    EXPECT_EQ(members(mesh["tp"]), (std::array{"01", "23", "45"}.at(world.rank() / 2)));
    const Group both = mesh[{"pp", "tp"}];
    EXPECT_EQ(members(both), "012345");
    EXPECT_EQ(both.name(), "pp+tp");
    EXPECT_EQ(both, (mesh[{"pp", "tp"}]));
  });
}

TEST_P(Conformance, CounterRecordsOperationsAndBytesByAxis) {
  on(2, [](const Group& world) {
    const CommCounter outer;
    const Mesh mesh(world, {{"dp", 2}, {"tp", 1}});
    mesh["dp"].all_reduce({at::ones({3}), at::ones({2}, at::kLong)}).wait();
    mesh["tp"].all_reduce(at::ones({3})).wait();
    {
      CommCounter inner;
      mesh["dp"].all_gather(at::empty({8}), at::ones({4})).wait();
      mesh["dp"].reduce_scatter(at::empty({5}), at::ones({10})).wait();
      EXPECT_EQ(inner.total(), (CommCounter::Tally{2, 72}));
      inner.reset();
      EXPECT_TRUE(inner.tallies().empty());
    }
    world.all_reduce(at::ones({1})).wait();
    world.all_reduce(at::ones({1})).wait();
    EXPECT_EQ(outer.tallies(), (CommCounter::Tallies{{{"dp", Operation::AllReduce}, {1, 28}},
                                                     {{"dp", Operation::AllGather}, {1, 32}},
                                                     {{"dp", Operation::ReduceScatter}, {1, 40}},
                                                     {{"world", Operation::AllReduce}, {2, 8}}}));
    EXPECT_EQ(outer.count("world", Operation::AllReduce), 2);
    EXPECT_EQ(outer.bytes("dp", Operation::AllGather), 32);
    EXPECT_EQ(outer.count("tp", Operation::AllReduce), 0);
  });
}

TEST(SharedMemory, AddsInRankOrderAtEverySize) {
  for (const int64_t length : {4, 400'000}) {
    const auto all = at::randn({4, length}, at::detail::createCPUGenerator(3));
    const auto in_order = all[0] + all[1] + all[2] + all[3];
    on_ranks(4, [&](const Group& world) {
      const auto sum = all[world.rank()].clone();
      const auto part = at::empty({length / 4});
      world.reduce_scatter(part, sum).wait();
      world.all_reduce(sum).wait();
      EXPECT_TRUE(sum.equal(in_order));
      EXPECT_TRUE(part.equal(in_order.chunk(4)[world.rank()]));
    });
  }
}

TEST(SharedMemory, IsWhatAutoPicksOnOneHost) {
  on_ranks(2, [](const Group& world) { EXPECT_EQ(world.backend(), Backend::Shm); }, Backend::Auto);
}

}  // namespace
}  // namespace braid::test
