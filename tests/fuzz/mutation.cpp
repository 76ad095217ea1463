#include "tests/fuzz/mutation.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace braid::fuzz {
namespace {

constexpr std::array kAwkwardValues = {"-1",
                                       "0",
                                       "1",
                                       "0.5",
                                       "65536",
                                       "16777215",
                                       "2147483647",
                                       "2147483648",
                                       "4611686018427387904",
                                       "9223372036854775807",
                                       "-9223372036854775808",
                                       "18446744073709551615",
                                       "99999999999999999999",
                                       "1e308",
                                       "-1e308",
                                       "1e-320",
                                       "null",
                                       "true",
                                       "false",
                                       "[]",
                                       "[1]",
                                       "[[]]",
                                       R"(["a", null])",
                                       "{}",
                                       R"({"a": 1})",
                                       R"("")",
                                       R"("../x")",
                                       R"("\u0000")",
                                       R"("\u00e9")"};

/// The position after the value that begins at `at`, to judge by its first character alone.
size_t after_value(std::string_view input, size_t at) {
  const char first = input[at];
  if (first == '"') return std::min(input.find('"', at + 1), input.size() - 1) + 1;
  if (first != '[' && first != '{') return std::min(input.find_first_not_of("0123456789", at), input.size());
  int depth = 0;
  do {
    if (input[at] == '[' || input[at] == '{') ++depth;
    if (input[at] == ']' || input[at] == '}') --depth;
  } while (++at < input.size() && depth > 0);
  return at;
}

/// Where a number, or what follows a key, begins at or after `at`.
size_t next_value(std::string_view input, size_t at, bool is_number) {
  if (is_number) return input.find_first_of("0123456789", at);
  return input.find_first_of("\"[{0123456789", input.find_first_of(":=", at));
}

}  // namespace

std::string mutated(std::string input, std::minstd_rand& random) {
  if (input.empty()) return input;
  const size_t at = random() % input.size();
  const auto choice = random() % 16;
  if (const size_t value = next_value(input, at, choice % 2 == 0); choice < 10 && value != std::string::npos)
    return input.replace(value, after_value(input, value) - value, kAwkwardValues.at(random() % kAwkwardValues.size()));
  if (choice == 10) return input.substr(0, at);
  input[at] = static_cast<char>(random());
  return input;
}

}  // namespace braid::fuzz
