#pragma once

#include "chat/templates.h"
#include "data/inputs.h"
#include "tokenizer/tokenizer.h"

#include <cstdint>
#include <string>
#include <vector>

namespace braid::data {

/// The fields of a record: a text, or a prompt and its completion.
struct JsonFields {
  std::string text = "text";
  std::string prompt = "prompt";
  std::string completion = "completion";
  /// Whether the user has named the text field, or a field of the pair, if only by its default name.
  bool names_text = false;
  bool names_pair = false;

  bool sets_text() const { return names_text || text != JsonFields().text; }
  bool sets_pair() const { return names_pair || renames_pair(); }
  bool renames_pair() const { return prompt != JsonFields().prompt || completion != JsonFields().completion; }
};

struct PrepareOptions {
  JsonFields fields;
  /// Whether a field that is set, and that no input uses, is refused. Turn it off for one part of a job's data (say,
  /// plain text to validate on) when another part uses the fields.
  bool require_fields = true;
  /// Whether one BOS token begins each document, even if the tokenizer does not add it.
  bool add_bos = false;
  Rules rules = Rules::Current;
  /// The files that the tokenizer was made from, with the chat template. The output records them, for
  /// `Tokens::tokenizer`.
  TokenizerFiles tokenizer_files;
  /// The day that a chat template takes for today.
  std::string date = chat::today();
  /// Whether the user has named the chat template. It then also renders each prompt with its completion.
  bool names_template = false;
  /// How many threads tokenise, or 0 for one on each core. The output does not depend on it.
  int threads = 0;
};

struct Prepared {
  int64_t documents = 0;  ///< Text files and records.
  int64_t pairs = 0;      ///< The documents that are a prompt and its completion.
  int64_t chats = 0;      ///< The documents that are chats.
  int64_t tokens = 0;
  int64_t prompt_tokens = 0;         ///< The tokens that the mask keeps out of the loss.
  std::vector<int64_t> ends;         ///< The number of tokens after each input.
  std::vector<std::string> notices;  ///< For the user: what the inputs hold that did not become tokens.
};

/// Turns text and records into a .npy file of tokens, in memory that does not grow with them, and shows its progress on
/// a terminal. A text file is one document, and so is a record. The tokenizer's end of text, or else a line end,
/// follows each record but a chat; the former also lies between text files. A document that already has its BOS or end
/// token does not get a second one. Nobody can read the output who cannot read every input.
///
/// Throws a UsageError with the file and the line or row of what it cannot take. After an error or a signal, `output`
/// is as it was, and no partial file is left. The names of partial files begin with "." and the name of `output`.
Prepared prepare(const std::vector<Input>& inputs, const Tokenizer& tokenizer, const PrepareOptions& options,
                 const std::filesystem::path& output);

}  // namespace braid::data
