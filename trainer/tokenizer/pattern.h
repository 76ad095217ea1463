#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace braid::detail {

/// What a step of a tokenizer looks for in a text: a string, a class of characters, or a regular expression.
class Pattern {
 public:
  using Visit = std::function<void(size_t start, size_t end, bool is_match)>;

  static Pattern literal(std::string text);
  /// Matches each character of the class by itself.
  static Pattern characters(bool (*is_member)(int32_t code));
  /// An expression in the syntax of Oniguruma, which the `tokenizers` package uses. Throws a UsageError for a bad one.
  static Pattern regex(const std::string& source);
  /// The `pattern` of a Split or Replace step.
  static Pattern of_step(const nlohmann::json& step);

  /// Visits the matches in `text` and the gaps around them, in order. A match may be empty, but a gap may not. `text`
  /// must be valid UTF-8. Throws a UsageError if an expression takes too long.
  void scan(std::string_view text, const Visit& visit) const;

  /// Whether each match is one character, which matches whatever is around it.
  bool matches_characters() const { return matches_characters_; }

 private:
  using Found = std::function<void(size_t start, size_t end)>;
  using FindAll = std::function<void(std::string_view text, const Found& found)>;
  class Regex;

  Pattern(FindAll find_all, bool matches_characters)
      : find_all_(std::move(find_all)), matches_characters_(matches_characters) {}

  FindAll find_all_;
  bool matches_characters_;
};

}  // namespace braid::detail
