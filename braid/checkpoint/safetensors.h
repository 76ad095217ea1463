#pragma once

#include <braid/nn/layer.h>

#include <filesystem>

namespace braid {

/// The tensors of a safetensors file, as read-only views of it: only the parts that are used are read from disk.
/// Throws a UsageError that names the file if it is missing, damaged or cut short.
NamedTensors read_safetensors(const std::filesystem::path& file);

/// The same for the files beside an index, such as model.safetensors.index.json, that its `weight_map` names.
NamedTensors read_safetensors_index(const std::filesystem::path& index);

}  // namespace braid
