#pragma once

// RoPE's settings, in config.json and among a job's keys.

#include <braid/models/decoder.h>

#include "config/config.h"
#include "hub/json_settings.h"

namespace braid::train {

/// Reads RoPE's settings into `model` as transformers 5 reads them, and returns those that have no effect. What `model`
/// has beforehand is the default.
std::vector<std::string> read_rope_settings(const JsonSettings& settings, DecoderConfig& model);

/// Applies the job's RoPE keys. A scaling that they switch on stretches RoPE beyond `unscaled_context`.
void apply_rope_keys(const Config& job, int64_t unscaled_context, DecoderConfig& model);

/// Returns RoPE's part of config.json, in transformers 4's form. transformers 5 reads that too, while 4 ignores the
/// `rope_parameters` of 5.
nlohmann::json rope_settings(const DecoderConfig& model);

/// Returns RoPE's part of `Model::adjustable`.
nlohmann::json adjustable_rope_settings(const DecoderConfig& model);

}  // namespace braid::train
