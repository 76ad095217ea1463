#include "support/choices.h"

#include <braid/error.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace braid::detail {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string nearest(std::string_view given, const std::vector<std::string>& choices) {
  const std::string lower = lowercase(given);
  return std::ranges::min(choices, {}, [&](const auto& choice) { return edit_distance(lower, lowercase(choice)); });
}

std::string suggest(std::string_view given, const std::vector<std::string>& choices) {
  constexpr size_t kLongestList = 16;
  if (choices.empty()) return "there is none to choose from";
  const std::string guess = nearest(given, choices);
  if (choices.size() == 1 || choices.size() > kLongestList) return fmt::format("did you mean '{}'?", guess);
  if (edit_distance(lowercase(given), lowercase(guess)) >= given.size())
    return fmt::format("the choices are {}", fmt::join(choices, ", "));
  return fmt::format("did you mean '{}'? The choices are {}", guess, fmt::join(choices, ", "));
}

size_t choose(std::string_view what, std::string_view given, const std::vector<std::string>& choices) {
  const auto match = std::ranges::find(choices, lowercase(given), lowercase);
  if (match == choices.end()) throw UsageError("unknown {} '{}'; {}", what, given, suggest(given, choices));
  return static_cast<size_t>(match - choices.begin());
}

}  // namespace braid::detail
