#pragma once

#include <filesystem>
#include <string>

namespace braid::train {

/// Writes the model of a run, a checkpoint or a Hugging Face folder into a new or empty folder, as transformers
/// loads it. `dtype` is float32, bfloat16 or float16. LoRA adapters are merged into the weights.
void export_model(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const std::string& dtype);

/// Writes the adapters of a LoRA run into a new or empty folder, as PEFT loads them. A base model that transformers
/// could not load as the run has it is written too, into the subfolder `base`.
void export_adapters(const std::filesystem::path& source, const std::filesystem::path& destination,
                     const std::string& dtype);

}  // namespace braid::train
