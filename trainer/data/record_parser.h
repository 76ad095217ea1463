#pragma once

#include "data/field_use.h"
#include "data/record_index.h"

#include <nlohmann/json.hpp>

#include <memory>
#include <string_view>

namespace braid::data {

/// What one record gives to train on.
struct Record {
  RecordKind kind = RecordKind::Text;
  std::string_view prompt;
  std::string_view text;        ///< The document, or the prompt's completion.
  nlohmann::ordered_json chat;  ///< The fields of a chat, for a `chat::Encoder`.
  /// If the chat has numbers beyond 64 bits, `chat` has null in their place, and this is the chat with 1 in their
  /// place. The numbers do not matter if both give the same tokens.
  nlohmann::ordered_json chat_with_stand_ins;
};

/// Picks the fields out of records. In order, it takes a text field that the user has set, a prompt with its
/// completion, a chat, or the usual text field. A field that is null counts as absent.
class RecordParser {
 public:
  /// Without a chat template, a record is read as a chat only if it cannot be read otherwise.
  /// If it `renders_pairs`, a prompt and its completion are a user's message and its answer.
  RecordParser(JsonFields fields, Rules rules, bool has_chat_template = true, bool renders_pairs = false);
  RecordParser(const RecordParser&) = delete;
  RecordParser& operator=(const RecordParser&) = delete;
  ~RecordParser();

  /// The result is valid until the next call. Throws a UsageError that gives the cause, but not the file or row.
  /// `holds_only_strings` is that of the record's `Rows`.
  Record parse(std::string_view json, bool holds_only_strings = false);

  /// The use of fields since the last call.
  FieldUse take_use();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace braid::data
