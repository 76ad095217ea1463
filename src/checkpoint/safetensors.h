#pragma once

// The safetensors format. Not part of the public interface.

#include <braid/nn/layer.h>

#include "support/durable.h"

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

using SafetensorsMetadata = std::map<std::string, std::string>;

/// A file in memory, of which only the parts that are used are read from disk. The tensors are read-only.
struct Safetensors {
  NamedTensors tensors;
  SafetensorsMetadata metadata;
  std::string header;  ///< The bytes before the first tensor's.
  int64_t size = 0;
};

/// Throws a UsageError that names the file if it is missing, damaged or cut short, or if its tensors overlap or leave
/// a gap.
Safetensors read_safetensors(const std::filesystem::path& file);

/// The files beside an index, such as model.safetensors.index.json, that its `weight_map` names.
std::vector<std::filesystem::path> indexed_safetensors(const std::filesystem::path& index);

/// The bytes that a file of those contiguous CPU tensors begins with. Theirs follow in the order of `in_file_order`.
std::string safetensors_header(const NamedTensors& tensors, const SafetensorsMetadata& metadata);
std::vector<std::pair<std::string, std::string_view>> in_file_order(const NamedTensors& tensors);

/// The format's name of a dtype, such as "F32", and back. They throw a UsageError for one that it lacks.
std::string safetensors_dtype_name(at::ScalarType dtype);
at::ScalarType safetensors_dtype(const std::string& name);

}  // namespace braid::detail
