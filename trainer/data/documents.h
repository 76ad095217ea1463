#pragma once

#include "data/prepare.h"
#include "data/token_writer.h"

#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace braid::data {

/// Turns documents into tokens, with the special tokens around them. A document is `begin`, any number of `append`s or
/// one `append_pair`, and `end`.
class DocumentEncoder {
 public:
  /// Throws a UsageError if `options` asks for a BOS token that the tokenizer does not name.
  DocumentEncoder(const Tokenizer& tokenizer, const PrepareOptions& options, TokenWriter& writer);

  /// What follows a document, after the tokenizer's own suffix.
  enum class Ending : uint8_t {
    None,
    EndOfText,        ///< If the tokenizer has that token.
    EndOfTextOrLine,  ///< A line end, if the tokenizer lacks that token.
  };

  void begin();
  /// Each text but the last has to end at a `Tokenizer::last_safe_cut`.
  void append(std::string_view text, TextPart part = TextPart::First);
  /// Tokenises the two as one text. Each token that holds any of the completion is trained on, and no earlier one.
  void append_pair(std::string_view prompt, std::string_view completion);
  void end(Ending ending);

  int64_t prompt_tokens() const { return prompt_tokens_; }
  /// How many bytes of the documents were left out because the vocabulary lacks them.
  int64_t dropped_bytes() const { return dropped_bytes_; }

 private:
  bool is_in_opening(int32_t token) const;
  void encode(std::string_view text, TextPart part = TextPart::First);
  size_t tokens_within(std::string_view prompt) const;
  void write(std::span<const int32_t> tokens, bool trained_on);

  const Tokenizer& tokenizer_;
  TokenWriter& writer_;
  Rules rules_;
  std::vector<int32_t> opening_;
  std::vector<int32_t> tokens_;
  bool opened_ = false;          // Whether the present document's opening has been written.
  std::optional<int32_t> last_;  // The present document's last trained token, white space aside.
  int64_t prompt_tokens_ = 0;
  int64_t dropped_bytes_ = 0;
};

}  // namespace braid::data
