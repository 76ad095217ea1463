#pragma once

// The settings of latent attention, in config.json and among a job's keys.

#include "config/config.h"
#include "hub/model_options.h"

namespace braid::train {

namespace option {

/// The sizes of latent attention, which also give the model its `head_dim` and `kv_heads`.
ModelOption latent_attention();
/// Comes after `latent_attention`.
ModelOption rope_interleave();

}  // namespace option

/// Applies the job's keys to the latent attention that the options have read into `model`. Unless the model
/// `keeps_sizes`, the sizes that the keys leave out are chosen to suit its width.
void apply_latent_keys(const Config& job, bool keeps_sizes, DecoderConfig& model);

}  // namespace braid::train
