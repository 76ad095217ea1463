#pragma once

// The folders that the `datasets` package writes. Each has Arrow files and a dataset_info.json. `save_to_disk` writes
// one for each split, with a state.json that lists its files. The cache has one for all splits, and ends the name of
// each file with its split.

#include <filesystem>
#include <optional>
#include <string>

namespace braid::data {

struct SavedPart {
  bool is_listed = false;  ///< False for what is left of an earlier save, and for the results of `map` and `filter`.
  std::string split;       ///< Empty for a file of `save_to_disk`.
};

/// Nothing unless `file` is an Arrow file in such a folder. Throws a UsageError that names a damaged side file.
std::optional<SavedPart> saved_part(const std::filesystem::path& file);

/// Whether `file` is one of the JSON files with which the package describes a data set.
bool is_side_file(const std::filesystem::path& file);

}  // namespace braid::data
