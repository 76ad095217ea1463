#pragma once

#include <braid/models/llama.h>

#include <filesystem>

namespace braid::train {

/// The shape in the config.json of a Hugging Face folder, in its old or new spelling. Throws a UsageError that names a
/// setting that is missing, or that braid's Llama cannot follow.
LlamaConfig read_llama_config(const std::filesystem::path& folder);

/// Views of the folder's safetensors, under braid's parameter names. Throws a UsageError that names a tensor unless
/// they are exactly the parameters of `shape`.
NamedTensors read_llama_weights(const std::filesystem::path& folder, const LlamaConfig& shape);

}  // namespace braid::train
