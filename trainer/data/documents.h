#pragma once

#include "data/prepare.h"
#include "data/token_writer.h"

#include <optional>
#include <span>
#include <vector>

namespace braid::data {

/// Writes the tokens of documents, with the special tokens around them, and counts them.
class DocumentWriter {
 public:
  /// Throws a UsageError if `options` asks for a BOS token that the tokenizer does not name.
  DocumentWriter(const Tokenizer& tokenizer, const PrepareOptions& options, TokenWriter& writer, Prepared& counts);

  /// A text file is any number of `append_text`s, and `end_text`. No end-of-text token follows the last input.
  void append_text(std::span<const int32_t> tokens);
  void end_text(bool is_last_input);

  /// `trained` says for each token whether it is trained on. A chat gets no special tokens: it has its template's.
  void add_record(RecordKind kind, std::span<const int32_t> tokens, std::span<const uint8_t> trained);

  /// How many chats have no token to train on.
  int64_t untrained_chats() const { return untrained_chats_; }

 private:
  /// What follows a document, after the tokenizer's own suffix.
  enum class Ending : uint8_t {
    None,
    EndOfText,        ///< If the tokenizer has that token.
    EndOfTextOrLine,  ///< A line end, if the tokenizer lacks that token.
  };

  void add_chat(std::span<const int32_t> tokens, std::span<const uint8_t> trained);
  bool is_in_opening(int32_t token) const;
  void write(std::span<const int32_t> tokens, bool trained_on);
  void end(RecordKind kind, Ending ending);

  const Tokenizer& tokenizer_;
  TokenWriter& writer_;
  Prepared& counts_;
  Rules rules_;
  std::vector<int32_t> opening_;
  std::vector<int32_t> closing_;
  bool opened_ = false;          // Whether the present document's opening has been written.
  std::optional<int32_t> last_;  // The present document's last trained token, white space aside.
  int64_t untrained_chats_ = 0;
};

}  // namespace braid::data
