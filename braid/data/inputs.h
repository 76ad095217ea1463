#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace braid::data {

/// One file of a corpus.
struct Input {
  enum class Kind : uint8_t { Text, JsonLines, Tokens };

  std::filesystem::path path;
  Kind kind;
};

/// The files that `paths` stand for. A folder stands for the files below it in order of name, less those that are
/// hidden or binary, and a pattern for its matches: `*`, `?` and `[]` stay within a name, and `**` does not. Throws a
/// UsageError that names a path without a fit file, or two files of which only one holds tokens. Folders and
/// patterns do not reach into the folder `left_out`.
std::vector<Input> find_inputs(const std::vector<std::filesystem::path>& paths,
                               const std::filesystem::path& left_out = {});

/// Where the mask of a file of tokens is, if it has one: `x.mask.npy` for `x.npy`.
std::filesystem::path mask_path(const std::filesystem::path& tokens);

}  // namespace braid::data
