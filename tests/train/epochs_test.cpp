#include "job/epochs.h"

#include <gtest/gtest.h>

#include <random>

namespace braid::train {
namespace {

TEST(Epochs, TheCountedStepsTakeEachSampleOnceFromWhereverARunResumes) {
  std::mt19937 random(3);
  const auto draw = [&](int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random); };
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t per_epoch = 2 * draw(1, 12);
    const int64_t halves = draw(1, 7);
    Config config;
    config.training.global_batch = draw(1, 30);
    config.training.epochs = static_cast<double>(halves) / 2;
    const int64_t all = halves * per_epoch / 2;

    int64_t cursor = draw(0, all);
    for (int64_t left = steps_to_last_epoch(config, per_epoch, cursor); left > 0; --left) {
      ASSERT_LT(cursor, all);
      const Range batch = batch_at(config, per_epoch, cursor);
      ASSERT_EQ(batch.start / per_epoch, (batch.start + batch.length - 1) / per_epoch);
      cursor += batch.length;
      ASSERT_TRUE(batch.length == config.training.global_batch || cursor % per_epoch == 0 || cursor == all);
    }
    ASSERT_EQ(cursor, all);
    ASSERT_EQ(steps_to_last_epoch(config, per_epoch, all + 1), 0);
  }
}

}  // namespace
}  // namespace braid::train
