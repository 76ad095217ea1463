#include "data/mixture.h"

#include <gtest/gtest.h>

#include <random>

namespace braid::data {
namespace {

TEST(Interleaving, GivesEachSourceItsShareInEveryPrefixAndSkipsNoSample) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<double> weights(1 + (random() % 9));
    for (double& weight : weights) weight = random() % 4 == 0 ? 0 : static_cast<double>(random() % 1000) / 7;
    weights[random() % weights.size()] += 1;
    const double sum = std::reduce(weights.begin(), weights.end());
    const Interleaving order = Interleaving::of(weights);

    const int64_t first = trial % 2 == 0 ? 0 : int64_t{1} << 28;
    std::vector<int64_t> taken = order.taken_before(first);
    for (int64_t cursor = first; cursor < first + 500; ++cursor) {
      const auto [source, index] = order.locate(cursor);
      ASSERT_GT(weights[source], 0);
      ASSERT_EQ(index, taken[source]++);
      ASSERT_EQ(taken, order.taken_before(cursor + 1));
      ASSERT_NEAR(taken[source], static_cast<double>(cursor + 1) * weights[source] / sum, 2);
    }
  }
}

TEST(Interleaving, DependsOnlyOnTheRatiosOfTheWeights) {
  EXPECT_EQ(Interleaving::of(std::array{1.0, 3.0}).sums, Interleaving::of(std::array{0.25, 0.75}).sums);
  EXPECT_GT(Interleaving::of(std::array{1e300, 1e-300}).share(1), 0);
}

}  // namespace
}  // namespace braid::data
