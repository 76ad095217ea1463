#include <braid/comm/counter.h>
#include <braid/nn/dropout.h>
#include <braid/ops/ops.h>
#include <braid/tensor_parallel/parallelize.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <random>

namespace braid::test {
namespace {

at::Tensor own_run(const at::Tensor& whole, int64_t dim, const Group& group) {
  const Range own = even_part(whole.size(dim), group.rank(), group.size());
  return whole.narrow(dim, own.start, own.length);
}

TEST(Redistribute, EveryPairKeepsTheValueAndGivesOneProcesssGradient) {
  const at::Tensor whole = random({2, 7, 4}, 0);
  const at::Tensor weights = random({2, 7, 4}, 1);
  const std::vector<Distribution> all = {kReplicated, kPartial, sharded(0), sharded(1), sharded(-1)};
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    const auto check = [&](const Group& group) {
      for (const Distribution from : all) {
        for (const Distribution to : all) {
          SCOPED_TRACE(
              fmt::format("{}:{} to {}:{}", static_cast<int>(from.kind), from.dim, static_cast<int>(to.kind), to.dim));
          const auto part_of = [&](const at::Tensor& tensor) {
            return from.kind == Distribution::Kind::Sharded ? own_run(tensor, from.dim, group) : tensor;
          };
          const double share = from == kPartial ? (group.rank() + 1) / 6.0 : 1;
          const at::Tensor part = (part_of(whole) * share).requires_grad_();
          const at::Tensor moved = redistribute(part, from, to, group);
          if (to.kind == Distribution::Kind::Sharded) {
            EXPECT_TRUE(close(moved, own_run(whole, to.dim, group)));
          }
          const at::Tensor result = redistribute(moved, to, kReplicated, group);
          EXPECT_TRUE(close(result, whole));
          (result.square() * weights).sum().backward();
          EXPECT_TRUE(close(part.grad(), part_of(2 * whole * weights)));
        }
      }
    };
    on_ranks(3, check, backend);
  }
  EXPECT_THAT([&] { redistribute(whole, sharded(3), kReplicated, Group()); }, throws("3 dimensions", "dimension 3"));
}

TEST(Partition, PartsOfAttentionCoverEveryHeadAndKeepQueriesWithTheirKeys) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t kv_heads = 1 + (random() % 6);
    const int64_t run = 1 + (random() % 5);
    const int ranks = 1 + static_cast<int>(random() % 9);
    SCOPED_TRACE(fmt::format("{} x {} heads on {} ranks", kv_heads, run, ranks));
    int64_t next = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const Range queries = query_heads(kv_heads * run, kv_heads)(kv_heads * run, rank, ranks);
      const Range keys = key_value_heads(kv_heads * run, kv_heads)(kv_heads, rank, ranks);
      ASSERT_EQ(queries.start, std::exchange(next, next + queries.length));
      ASSERT_EQ(queries.length == 0, keys.length == 0);
      for (int64_t i = 0; i < queries.length; ++i) {
        ASSERT_EQ((queries.start + i) / run, keys.start + (i / (queries.length / keys.length)));
      }
    }
    EXPECT_EQ(next, kv_heads * run);
  }
}

TEST(LossParallel, EqualsTheWholeLossWithAnOddVocabularyAndSendsNoLogit) {
  const at::Tensor targets = at::tensor({0L, 100L, ops::kIgnoreIndex, 50L, 33L, 34L}).view({2, 3});
  const at::Tensor whole = (30 * random({2, 3, 101}, 0)).requires_grad_();
  const at::Tensor expected = at::cross_entropy_loss(whole.flatten(0, 1), targets.flatten(), {}, at::Reduction::Sum);
  expected.backward();
  on_ranks(3, [&](const Group& group) {
    for (const bool plain : {false, true}) {
      const auto scope = plain ? std::make_unique<ops::PlainScope>() : nullptr;
      const at::Tensor logits = own_run(whole.detach(), 2, group).clone().requires_grad_();
      const CommCounter counter;
      const at::Tensor loss = parallel_cross_entropy(logits, targets, group);
      loss.backward();
      EXPECT_TRUE(close(loss, expected));
      EXPECT_TRUE(close(logits.grad(), own_run(whole.grad(), 2, group)));
      EXPECT_EQ(counter.total(), (CommCounter::Tally{1, 3 * 6 * 2 * sizeof(float)}));
      EXPECT_THAT([&] { parallel_cross_entropy(logits, targets + 1, group); }, throws("target 101", "0 to 100"));
    }
  });
}

TEST(Dropout, AMaskDependsOnTheStreamTheSampleAndThePositionAlone) {
  const at::Tensor ones = at::ones({6, 40, 50});
  const at::Tensor keys = sample_keys(1, 10, 6);
  Dropout dropout(0.25, "a");
  const at::Tensor whole = dropout(ones, keys);
  EXPECT_NEAR(whole.eq(0).to(at::kDouble).mean().item<double>(), 0.25, 0.02);
  EXPECT_FLOAT_EQ(whole.max().item<float>(), 1 / 0.75);
  EXPECT_TRUE(dropout(ones.slice(0, 2).slice(1, 0, 9), sample_keys(1, 12, 4)).equal(whole.slice(0, 2).slice(1, 0, 9)));
  EXPECT_FALSE(whole[0].equal(whole[1]));
  EXPECT_FALSE(whole[0][0].equal(whole[0][1]));
  EXPECT_FALSE(Dropout(0.25, "b")(ones, keys).equal(whole));
  EXPECT_FALSE(dropout(ones, sample_keys(2, 10, 6)).equal(whole));
  EXPECT_THAT([&] { dropout(ones, keys.slice(0, 1)); }, throws("key for each sample"));

  dropout->set_locator([](at::IntArrayRef /*shape*/) { return std::vector<int64_t>{0, 3, 7}; });
  EXPECT_TRUE(dropout(ones.slice(1, 3).slice(2, 7), keys).equal(whole.slice(1, 3).slice(2, 7)));
  dropout->eval();
  EXPECT_TRUE(dropout(ones, at::Tensor()).equal(ones));
}

}  // namespace
}  // namespace braid::test
