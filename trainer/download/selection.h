#pragma once

// Which of a model's files braid reads.

#include "download/fetch.h"

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace braid::download {

/// Paths of files, relative to the root of a model.
using FileNames = std::set<std::string>;

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kSingleWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
inline constexpr const char* kAdapterFile = "adapter_config.json";

/// The files that change what braid does, but that a model need not have. A snapshot is known to be whole only once the
/// cache can tell of each whether the model has it.
std::vector<std::string> optional_files(Need need);

/// The files among `names` that `need` calls for, other than the weights and their index.
FileNames small_files(const FileNames& names, Need need);

/// Whether an index says which of `names` hold the weights. As in transformers, a single file wins over an index.
bool uses_index(const FileNames& names);

/// The files that hold the weights. If the model `uses_index`, that is read from `snapshot`. Throws a UsageError if the
/// index names anything but files beside it.
FileNames weight_files(const FileNames& names, const std::filesystem::path& snapshot);

}  // namespace braid::download
