#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

/// Tokens that are found in the text before it is cut into words, such as <|endoftext|>.
class AddedTokens {
 public:
  struct Token {
    std::string text;
    int32_t number = 0;
    bool single_word = false;  ///< Whether the token matches only as a whole word.
    bool strips_left = false;  ///< Whether the token absorbs the white space before it.
    bool strips_right = false;
    bool stays_text = false;  ///< Where it is found, it is encoded as ordinary text.
  };

  void add(Token token);

  /// Appends the added tokens in `text` to `tokens`, and calls `between` on what lies around them. Of those that begin
  /// first, the longest counts.
  void split(std::string_view text, std::vector<int32_t>& tokens,
             const std::function<void(std::string_view)>& between) const;

  /// Whether one of them touches or covers position `at`, or might if `text` continued.
  bool near(std::string_view text, size_t at) const;

 private:
  const Token* starting(std::string_view text) const;

  std::array<std::vector<Token>, 256> by_first_byte_;  // Longest first.
  size_t longest_ = 0;
};

}  // namespace braid::detail
