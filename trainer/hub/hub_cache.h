#pragma once

#include <filesystem>
#include <string>

namespace braid::train {

/// Whether `text` has the form of a model's name on the Hugging Face hub: `name` or `owner/name`.
bool is_hub_name(const std::string& text);

/// That model's folder in the local Hugging Face cache. Throws a UsageError with the command that downloads it.
std::filesystem::path cached_hub_folder(const std::string& name);

}  // namespace braid::train
