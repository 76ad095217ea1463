#pragma once

#include "data/inputs.h"

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace braid::data {

/// One split of a data set that is laid out as on the Hugging Face hub.
struct DataSetSplit {
  std::string name;
  std::vector<std::filesystem::path> files;  ///< In the order in which they were given.
};

/// The wanted split of the data set in `folder`, whose visible files are `files`. Nothing if the folder is not a data
/// set's. A data set's folder has a README.md and data files, and either that README is a data set's card, or no other
/// file could be meant as text to train on. The card's `data_files`, or else the words in a file's path, give its
/// split, as in "data/train-00000.jsonl". The folders that the `datasets` package writes are data sets' too.
///
/// Throws a UsageError if the data set lacks that split or all data, or if the files' names do not tell its splits
/// apart.
std::optional<DataSetSplit> find_split(const std::filesystem::path& folder,
                                       const std::vector<std::filesystem::path>& files, Split split);

}  // namespace braid::data
