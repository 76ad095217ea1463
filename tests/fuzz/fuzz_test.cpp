#include "tests/fuzz/parsers.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace braid::test {
namespace {

/// Changes a byte, or puts an awkward value in the place of a number.
std::string mutated(std::string input, std::mt19937& random) {
  constexpr std::array kAwkward = {"-1",   "0",  "2147483648", "4611686018427387904", "99999999999999999999",
                                   "null", "[]", "\"../x\""};
  const size_t at = 1 + (random() % (input.size() - 1));
  const size_t number = input.find_first_of("0123456789", at);
  if (random() % 2 == 0 && number != std::string::npos) {
    return input.replace(number, input.find_first_not_of("0123456789", number) - number,
                         kAwkward.at(random() % kAwkward.size()));
  }
  if (random() % 8 == 0) return input.substr(0, at);
  input[at] = static_cast<char>(random());
  return input;
}

TEST(Parsers, TakeOrRefuseWhateverTheyAreGiven) {
  const std::vector<std::string> inputs = valid_inputs();
  std::mt19937 random(0);
  for (const std::string& valid : inputs) {
    ASSERT_TRUE(parse_anything(valid)) << valid;
    int refused = 0;
    for (int i = 0; i < 400; ++i) {
      const std::string input = mutated(valid, random);
      EXPECT_NO_THROW(refused += parse_anything(input) ? 0 : 1) << input;
    }
    EXPECT_GT(refused, 100) << valid;
  }
}

}  // namespace
}  // namespace braid::test
