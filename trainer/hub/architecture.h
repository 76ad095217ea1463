#pragma once

// How the trainer reads and writes each model family. architecture_table.cpp has the rows, and architecture.cpp has the
// code that all of them share.

#include "hub/json_settings.h"
#include "hub/model.h"

#include <string>
#include <utility>
#include <vector>

namespace braid::train {

/// The names of a model's settings in config.json. The defaults are Llama's. Null means that the family lacks one.
struct SettingNames {
  const char* dim = "hidden_size";
  const char* layers = "num_hidden_layers";
  const char* heads = "num_attention_heads";
  const char* kv_heads = "num_key_value_heads";
  const char* head_dim = "head_dim";
  const char* ffn_dim = "intermediate_size";
  const char* max_positions = "max_position_embeddings";
  const char* norm_eps = "rms_norm_eps";
  const char* padding_token = "pad_token_id";
  const char* embedding_dropout = nullptr;
  const char* attention_dropout = nullptr;
  const char* residual_dropout = nullptr;
};

/// A model that `model.flavour` can name. It has its architecture's family, whatever `config.family` says.
struct Flavour {
  std::string name;
  DecoderConfig config;
};

struct Architecture {
  std::string name;                ///< The value of `model.architecture`, and of `model_type` in config.json.
  std::string transformers_class;  ///< The value of `architectures` in config.json.
  /// The family, and transformers' defaults for settings that a config.json leaves out. If these have no `dim`, a
  /// config.json must give the sizes.
  DecoderConfig defaults;
  int64_t ffn_per_dim = 3;  ///< The MLP's width in multiples of `dim`, when nothing else gives it.
  SettingNames names;
  HubLayout tensors;
  /// The settings of config.json that braid implements only some values of, with those values.
  std::vector<std::pair<const char*, std::vector<nlohmann::json>>> fixed;
  std::vector<std::string> harmless;  ///< The settings of config.json that change nothing in training.
  std::vector<Flavour> flavours;

  /// Returns those `model` keys of a job that apply to this architecture, but not to every one.
  std::vector<std::string> own_keys() const;
  /// Returns the names under which a config.json may give settings that braid writes under another name.
  std::vector<std::string> aliases() const;

  /// Returns the model that the job's `model` keys describe.
  Model from_keys(const Config& job) const;
  /// Returns the model of a config.json, with the job's changes to RoPE and dropout. The result's `settings` are only
  /// those that braid uses, with the values that it uses.
  Model from_settings(const JsonSettings& settings, const Config& job) const;
};

const std::vector<Architecture>& architectures();

}  // namespace braid::train
