#pragma once

#include "config/hub_name.h"

#include <filesystem>
#include <string>

namespace braid::train {

/// The folder of the model called `name` in the local Hugging Face cache. Throws a UsageError with the command that
/// downloads it.
std::filesystem::path cached_hub_folder(const std::string& name);

}  // namespace braid::train
