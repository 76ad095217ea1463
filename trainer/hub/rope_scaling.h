#pragma once

// A `RopeScaling` as the `rope_scaling` or `rope_parameters` of a config.json.

#include <braid/models/rope.h>

#include "hub/json_settings.h"

namespace braid::train {

inline constexpr const char* kOriginalContext = "original_max_position_embeddings";

/// transformers' `rope_type` for a scaling, and back.
std::string_view scaling_name(const RopeScaling& scaling);
std::optional<RopeScaling::Type> scaling_type(std::string_view name);

/// Returns nothing for the type `default`. `context` is the model's `max_position_embeddings`. Unless the model
/// `is_latent`, all that `mscale` and `mscale_all_dim` do is to give `attention_factor`, which replaces them.
std::optional<RopeScaling> read_scaling(const JsonSettings& rope, int64_t context, bool is_latent);
nlohmann::json scaling_settings(const RopeScaling& scaling, int64_t context);

}  // namespace braid::train
