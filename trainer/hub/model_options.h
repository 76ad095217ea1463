#pragma once

// The settings of config.json that only some families have. A row of the table of architectures lists its own.

#include <braid/models/decoder.h>

#include "hub/json_settings.h"

#include <functional>

namespace braid::train {

/// Reads some settings into a model that has its sizes, and writes them back in a form that transformers 4 and 5 read
/// alike. A row's options are read in order. `write` is given a resolved model.
struct ModelOption {
  std::function<void(const JsonSettings& settings, DecoderConfig& model)> read;
  std::function<void(const DecoderConfig& model, nlohmann::json& settings)> write;
  bool is_shape =
      false;  ///< Whether the settings decide the parameters' shapes, so that no resumed run may change them.
  std::vector<std::string> keys;  ///< The `model` keys of a job that only a family with this option has.
  const char* alias =
      nullptr;  ///< A second name of a setting, which transformers 5 prefers, and which is never written.
};

namespace option {

/// A positive number. Without the setting, the member keeps its default.
ModelOption number(const char* name, double DecoderConfig::* member);
/// A setting that transformers accepts and ignores, and that other readers may not. It is written as null.
ModelOption ignored(const char* name);

/// A second name for the model's context, which transformers ignores and other readers need.
ModelOption copy_of_context(const char* name);

/// `head_dim`, for a family in which transformers runs only with `hidden_size / num_attention_heads`.
ModelOption derived_head_dim();

/// The gate's activation: SiLU, or GELU in its tanh form.
ModelOption activation(const char* name = "hidden_act");
ModelOption attention_bias();
ModelOption mlp_bias();

/// The two ways to give the factor of attention's scores.
ModelOption attention_multiplier();
ModelOption query_pre_attn_scalar();

/// `sliding_window`, for every block.
ModelOption sliding_window();
/// `sliding_window`, for every block if `use_sliding_window` switches it on.
ModelOption switched_window();
/// `layer_types`, for a family that is written without it if every block slides. Comes after `sliding_window`.
ModelOption optional_layer_types();
/// `sliding_window`, for the blocks that `layer_types` names. Without that list, the blocks are those of the family's
/// pattern, or of an option before this one.
ModelOption layer_types();
/// `use_sliding_window` switches the window on, from block `max_window_layers` on. Comes before `layer_types`.
ModelOption max_window_layers();
/// Every `sliding_window_pattern`-th block has full attention. Comes before `layer_types`.
ModelOption sliding_window_pattern();
/// `no_rope_layers`, or every `no_rope_layer_interval`-th block, has no RoPE. With `use_sliding_window`, those blocks
/// slide. Comes before `layer_types`.
ModelOption no_rope_layers();

}  // namespace option
}  // namespace braid::train
