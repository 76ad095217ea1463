#pragma once

#include "chat/chat.h"
#include "data/record_parser.h"
#include "data/records.h"

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid::data {

/// The tokens of some records or of a piece of text, without the special tokens around them.
struct Encoded {
  struct Document {
    RecordKind kind;
    size_t end;  ///< In `tokens`.
  };

  std::vector<int32_t> tokens;
  std::vector<uint8_t> trained;  ///< For each token of a record, whether it is trained on.
  std::vector<Document> documents;
  FieldUse use;
  std::map<std::string, int64_t> chat_notices;  ///< How many chats have each of the `EncodedChat::notices`.
  int64_t empty_pairs = 0;    ///< They are left out, like the rows of a sheet that have only their numbers so far.
  int64_t dropped_bytes = 0;  ///< How many bytes were left out because the vocabulary lacks them.
  int64_t rows = 0;           ///< The rows or lines that were read, up to the `fault` if there is one.
  std::optional<std::string> fault;  ///< What is wrong with the next row or line.
};

/// One thread's means to turn text and records into tokens.
class Encoder {
 public:
  Encoder(Tokenizer tokenizer, const PrepareOptions& options, bool has_chat_template);

  Encoded encode(const Rows& rows);
  /// `text` is a text file up to a `Tokenizer::last_safe_cut`, or from one on.
  Encoded encode(std::string_view text, TextPart part);

  /// Where a word begins in `text` that is too long to tokenise.
  std::optional<size_t> find_word_past_limit(std::string_view text) const;

 private:
  void add_record(std::string_view json, bool holds_only_strings, Encoded& encoded);
  void add_chat(const Record& record, Encoded& encoded);
  void append_tokens(std::string_view text, TextPart part, Encoded& encoded) const;
  size_t tokens_within(std::string_view prompt, std::span<const int32_t> tokens) const;

  Tokenizer tokenizer_;
  const PrepareOptions& options_;
  RecordParser parser_;
  std::optional<chat::Encoder> chat_encoder_;
};

}  // namespace braid::data
