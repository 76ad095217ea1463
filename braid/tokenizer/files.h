#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace braid {

/// The texts of a tokenizer's files, by name: tokenizer.json, and those that Hugging Face keeps beside it.
using TokenizerFiles = std::map<std::string, std::string>;

inline constexpr const char* kTokenizerFile = "tokenizer.json";

/// From a tokenizer.json of any name, or from the folder that holds one. Throws a UsageError if it cannot be read.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& path);

/// Those of a tokenizer whose 256 tokens are the bytes.
TokenizerFiles byte_tokenizer_files();

}  // namespace braid
