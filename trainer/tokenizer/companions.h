#pragma once

// The files that transformers reads beside a tokenizer.json, or in its place: its "companions".

#include <braid/error.h>

#include "tokenizer/definition.h"
#include "tokenizer/files.h"

#include <optional>

namespace braid::detail {

inline constexpr const char* kTokenizerSettingsFile = "tokenizer_config.json";
inline constexpr const char* kRolesFile = "special_tokens_map.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kGpt2EndOfText = "<|endoftext|>";

/// An empty object if there is no such file. Errors name the file in `folder`.
nlohmann::json parse_file(const TokenizerFiles& files, const char* name, const std::filesystem::path& folder = {});

/// The roles of a special_tokens_map.json in the form that tokenizer_config.json takes: each token is its text.
nlohmann::json without_flags(nlohmann::json roles);

/// The added tokens that tokenizer_config.json or added_tokens.json lists, each with the id that it states, in order of
/// those.
std::vector<nlohmann::json> listed_tokens(const TokenizerFiles& files, const char* file,
                                          const std::filesystem::path& folder = {});

/// The entry of `added_tokens` with that content, or null.
nlohmann::json find_added(const nlohmann::json& added_tokens, const nlohmann::json& content);

/// The class that a tokenizer_config.json names, without "Fast". GPT-2's own file names none.
std::string tokenizer_class(const nlohmann::json& settings);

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
    const bool is_companion = file.filename() == kTokenizerSettingsFile || file.filename() == kAddedTokensFile ||
                              file.filename() == kRolesFile;
    throw UsageError("'{}' is not a {}:{}", file.string(), is_companion ? file.filename().string() : kTokenizerFile,
                     message.substr(message.find(']') + 1));
  }
}

}  // namespace braid::detail
