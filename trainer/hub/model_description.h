#pragma once

// Finds the architecture that a job's keys or a config.json name, and has it describe the model. Nothing here has
// weights.

#include "hub/model.h"

namespace braid::train {

Model model_from_keys(const Config& config);

/// Returns the model of the config.json in `settings`, with the job's changes to it. Errors name `origin`.
Model model_from_settings(const nlohmann::json& settings, const std::filesystem::path& origin, const Config& config);

/// The first checkpoints hold their model's config.json as it came, with settings that had no effect on their run.
/// Their weights are those of the model without these settings, which this returns.
nlohmann::json without_ignored_settings(nlohmann::json saved);

}  // namespace braid::train
