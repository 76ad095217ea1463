#include "tests/fuzz/mutation.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

#include <gmock/gmock.h>

namespace braid::fuzz {

void PrintTo(const Target& target, std::ostream* stream) { *stream << target.name; }

namespace {

class Parsers : public ::testing::TestWithParam<Target> {};

TEST_P(Parsers, TakeOrRefuseWhateverTheyAreGiven) {
  constexpr size_t kInputs = 600;
  const Target& target = GetParam();
  const Seeds seeds = target.seeds();
  for (const std::string& seed : seeds) ASSERT_NO_THROW(target.parse(seed)) << seed;
  std::minstd_rand random;
  size_t taken = 0;
  for (size_t i = 0; i < kInputs; ++i) {
    const std::string input = mutated(seeds[i % seeds.size()], random);
    EXPECT_NO_THROW(taken += target.takes(input) ? 1 : 0) << input;
  }
  EXPECT_GT(taken, 0);
  EXPECT_LT(taken, kInputs);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Parsers, ::testing::ValuesIn(targets()), ::testing::PrintToStringParamName());

TEST(Parts, AreNeverWrittenOutsideTheirFolder) {
  const Parts safe = {{"a/b.c", "1\n"}, {"d", ""}};
  EXPECT_EQ(split_parts(join_parts({{"../a", "1"}, {"/a", "2"}, {"a/../../b", "3"}}) + join_parts(safe)), safe);
}

}  // namespace
}  // namespace braid::fuzz
