#pragma once

// A tokenizer's files, as they travel from a Hugging Face folder through a checkpoint into an export.

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// The bytes of a tokenizer's files, by their paths in its folder. There is no tokenizer.json among them if the folder
/// has its tokenizer only in a format that braid cannot read, such as tokenizer.model.
using TokenizerFiles = std::map<std::string, std::string>;

inline constexpr const char* kTokenizerFile = "tokenizer.json";

/// Reads a folder's tokenizer files, given the folder or its tokenizer.json. A file of another name is a tokenizer.json
/// that stands alone. What transformers takes from the other files, such as more added tokens, is merged into the
/// result's tokenizer.json. Throws a UsageError if there is no tokenizer, or if a file cannot be read.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& path);

/// Whether `path`, which is relative to a model's folder, is that of a tokenizer's file or of a chat template.
bool is_tokenizer_file(const std::filesystem::path& path);

/// Whether `folder` has any of the files that transformers reads a tokenizer from.
bool has_tokenizer(const std::filesystem::path& folder);

/// The files of a tokenizer whose 256 tokens are the bytes.
TokenizerFiles byte_tokenizer_files();

/// The files as one JSON object, for a checkpoint, and back. Errors name `origin`.
std::string to_json(const TokenizerFiles& files);
TokenizerFiles tokenizer_files_from_json(std::string_view json, const std::filesystem::path& origin);

/// A checksum of all that decides which token ids a text gets, the post-processor's included. It does not depend on how
/// the files are written, and it covers components that braid cannot run. It is empty for no files.
std::string tokenizer_digest(const TokenizerFiles& files);

/// One sentence for each setting in the other files that tokenizer.json overrules.
std::vector<std::string> tokenizer_notices(const TokenizerFiles& files);

/// The files with a post-processor that puts `Tokenizer::begin_of_text` before each text, unless it does so already.
TokenizerFiles with_begin_of_text(TokenizerFiles files);

/// The files with a tokenizer_config.json under which transformers 4 and 5 give the token ids that braid gives. The
/// files of a tokenizer that braid cannot run are returned as they are. `model_config` is the config.json that
/// will lie beside them. Its `model_type` bears on the tokenizer's class, and it may gain a `tokenizer_class`.
TokenizerFiles for_transformers(TokenizerFiles files, nlohmann::json* model_config = nullptr);

}  // namespace braid
