#pragma once

// Turns a record that holds a chat into tokens, and says which of them are the assistant's.

#include "chat/templates.h"
#include "tokenizer/tokenizer.h"

#include <nlohmann/json_fwd.hpp>

#include <array>
#include <memory>
#include <set>

namespace braid::chat {

/// The fields of a record that `is_chat` and `Encoder` read. A reader may leave out all others.
inline constexpr std::array<std::string_view, 14> kFields = {
    "messages", "conversations", "prompt", "completion", "instruction",          "input",  "output",
    "system",   "history",       "tools",  "documents",  "chat_template_kwargs", "images", "functions"};

/// Whether `record` has the fields of a chat: `messages`; `conversations`; `instruction` and `output`; or a `prompt` or
/// `completion` that is a list of messages. A field that is null counts as absent. A list may be a string of JSON.
bool is_chat(const nlohmann::ordered_json& record);

struct EncodedChat {
  std::string text;               ///< What `apply_chat_template` gives.
  std::vector<int32_t> tokens;    ///< The tokens of `text`, with no token added before or after them.
  std::vector<uint8_t> trained;   ///< For each token, 1 if it is trained on. All are 0 if no assistant speaks.
  std::set<std::string> notices;  ///< For the user: a clause on each thing of the chat that the model will not learn.
};

/// What a model is given, to answer a question.
struct ChatPrompt {
  std::string text;
  std::vector<int32_t> tokens;
  std::vector<std::string> stops;  ///< The answer ends before the first of these texts.
};

/// One thread at a time may use an encoder and its tokenizer.
class Encoder {
 public:
  /// `tokenizer` is that of `files`. `date`, such as "2026-12-31", is the day that a template's `strftime_now` gives.
  /// A template is parsed when a chat first needs it, so this does not throw for a tokenizer without one.
  Encoder(const TokenizerFiles& files, Tokenizer tokenizer, const std::string& date = today());
  Encoder(Encoder&&) noexcept;
  Encoder& operator=(Encoder&&) noexcept;
  ~Encoder();

  /// Throws a UsageError that gives the cause, to which the caller adds the record's file and row.
  EncodedChat encode(const nlohmann::ordered_json& record);

  /// The user's `question`, after the `system` message if there is one, with the header of the assistant's turn.
  ChatPrompt prompt(const std::string& question, const std::optional<std::string>& system = {});
  /// The texts with which the default template ends an answer. That of a chat's last answer comes first.
  std::vector<std::string> turn_ends();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

/// For a run that trains on chats: the files with the token that ends the assistant's turn as their `eos_token`, so
/// that `Tokenizer::end_of_text` gives that token and exports stop at it. The text of chats stays the same. Files
/// without a template, or whose template ends a turn with no added token, are returned as they are.
TokenizerFiles with_end_of_turn(TokenizerFiles files);

}  // namespace braid::chat
