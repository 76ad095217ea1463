#pragma once

#include "tokenizer/piece.h"

#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace braid::detail {

/// Tokens that are found in the text before it is cut into words, such as <|endoftext|>.
class AddedTokens {
 public:
  struct Token {
    int32_t number = 0;
    bool single_word = false;  ///< Whether the token matches only as a whole word.
    bool strips_left = false;  ///< Whether the token absorbs the white space before it.
    bool strips_right = false;
    bool stays_text = false;  ///< Where it is found, it is encoded as ordinary text.
  };

  /// Of two tokens with the same text, the first counts.
  void add(std::string_view text, const Token& token);

  /// Appends the added tokens in `piece` to `tokens`, and calls `between` on what lies around them. Of those that begin
  /// first, the longest counts.
  void split(const Piece& piece, std::vector<int32_t>& tokens, const PieceSink& between) const;

  /// Whether one of them touches or covers position `at`, or might if `text` continued, or might absorb the white space
  /// there.
  bool near(std::string_view text, size_t at) const;

  /// The length of the longest, in bytes.
  size_t longest() const { return longest_; }

 private:
  struct Match {
    const Token* token = nullptr;
    size_t bytes = 0;
  };
  Match longest_starting(std::string_view text) const;

  // A trie, since Gemma 3 has thousands of tokens that begin alike. Node 0 is the root.
  std::vector<std::optional<Token>> nodes_{1};
  std::unordered_map<size_t, size_t> children_;  // By 256 times the parent, plus a byte.
  std::bitset<256> first_bytes_;
  size_t longest_ = 0;
  bool any_strips_ = false;
};

}  // namespace braid::detail
