#pragma once

// The files that transformers reads beside a tokenizer.json, or in its place: its "companions".

#include <braid/error.h>

#include "tokenizer/definition.h"
#include "tokenizer/files.h"

#include <optional>

namespace braid::detail {

inline constexpr const char* kTokenizerSettingsFile = "tokenizer_config.json";

/// Merges into tokenizer.json the tokens and settings that transformers takes from its companions, and into
/// tokenizer_config.json the roles that special_tokens_map.json gives. Makes the tokenizer.json of GPT-2's vocab.json
/// and merges.txt. A file that needs no change keeps its bytes. Errors name the files in `folder`.
void merge_companions(TokenizerFiles& files, const std::filesystem::path& folder);

/// The text of the token that the files name for a role, such as "eos_token".
std::optional<std::string> token_for_role(const TokenizerFiles& files, const char* role);

/// Whether the files ask that special tokens in a text be encoded as ordinary text.
bool splits_special_tokens(const TokenizerFiles& files);

/// Calls `read`, and turns an exception of the JSON library into a UsageError about `file`.
template <typename Read>
auto naming_file(const std::filesystem::path& file, const Read& read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    const bool is_companion = file.filename() == kTokenizerSettingsFile || file.filename() == "added_tokens.json" ||
                              file.filename() == "special_tokens_map.json";
    throw UsageError("'{}' is not a {}:{}", file.string(), is_companion ? file.filename().string() : kTokenizerFile,
                     message.substr(message.find(']') + 1));
  }
}

}  // namespace braid::detail
