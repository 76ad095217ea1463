#pragma once

// RoPE's settings, in config.json and among a job's keys.

#include <braid/models/decoder.h>

#include "config/config.h"
#include "hub/json_settings.h"

namespace braid::train {

/// How a family's config.json gives its RoPE.
enum class RopeForm : uint8_t {
  /// One RoPE for all blocks, over whole heads.
  Usual,
  /// Also `partial_rotary_factor`. The only scaling is LongRoPE, which is also called `su` and `yarn`.
  Phi3,
  /// As `Usual`, but transformers 4 reads only a linear scaling, and only with the key `type`.
  Olmo2,
  /// Sliding blocks have the base `rope_local_base_freq`, and `rope_scaling` is for the other blocks.
  Gemma3,
  /// `rope_scaling` is for the blocks with full attention.
  Olmo3,
};

/// Reads RoPE's settings into `model`, which has its sizes, as transformers 5 reads them.
void read_rope_settings(RopeForm form, const JsonSettings& settings, DecoderConfig& model);

/// Applies the job's RoPE keys. A scaling that they switch on stretches RoPE beyond `unscaled_context`.
void apply_rope_keys(RopeForm form, const Config& job, int64_t unscaled_context, DecoderConfig& model);

/// Replaces RoPE's part of config.json, in transformers 4's form. transformers 5 reads that too, while 4 ignores the
/// `rope_parameters` of 5. Returns a notice if no form gives the same model in both.
std::optional<std::string> write_rope_settings(RopeForm form, const DecoderConfig& model, nlohmann::json& settings);

/// Returns RoPE's part of `Model::adjustable`.
nlohmann::json adjustable_rope_settings(const DecoderConfig& model);

}  // namespace braid::train
