#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace braid::data {

/// The rules by which files become tokens. A run keeps the rules that it began with, so that it resumes with the tokens
/// that it had. `Original` are the rules of braid 0.1.
enum class Rules : uint8_t { Original, Current };

/// The part of a data set from the Hugging Face hub that is wanted.
enum class Split : uint8_t { Train, Validation };

/// One file of a corpus.
struct Input {
  enum class Kind : uint8_t { Text, Json, Tokens, Csv, Parquet, Arrow };

  std::filesystem::path path;
  Kind kind;
  size_t source = 0;  ///< The index, among the paths given to `find_inputs`, of the one that led to this file.

  /// Whether Apache Arrow reads the file.
  bool is_table() const { return kind == Kind::Csv || kind == Kind::Parquet || kind == Kind::Arrow; }
};

struct FindOptions {
  /// Whether a file or a folder is braid's own output, which folders and patterns leave out.
  std::function<bool(const std::filesystem::path&)> is_output;
  Rules rules = Rules::Current;
  Split split = Split::Train;
};

struct Listing {
  std::vector<Input> inputs;
  std::vector<std::string> notices;  ///< For the user: the files that were skipped, and why.
};

/// The files that `paths` stand for. A folder stands for the files below it in order of name, less those that are
/// hidden or binary; a data set's folder stands for one split. A pattern stands for its matches: `*`, `?` and `[]` stay
/// within a name, and `**` does not. Only the first few kilobytes of each file are read.
///
/// Throws a UsageError that names a path without a usable file, data in a format that braid cannot read, or two files
/// of which only one holds tokens.
Listing find_inputs(const std::vector<std::filesystem::path>& paths, const FindOptions& options = {});

/// Where the mask of a file of tokens is, if it has one: `x.mask.npy` for `x.npy`.
std::filesystem::path mask_path(const std::filesystem::path& tokens);

/// Where Megatron's index of a file of tokens is, if it has one: `x.idx` for `x.bin`.
std::filesystem::path index_path(const std::filesystem::path& tokens);

}  // namespace braid::data
