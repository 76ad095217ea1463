#pragma once

#include <filesystem>
#include <string>

namespace braid::train {

/// Writes the model of a run, a checkpoint or a Hugging Face folder into a new or empty folder, as transformers
/// loads it. `dtype` is float32, bfloat16 or float16.
void export_model(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const std::string& dtype);

}  // namespace braid::train
