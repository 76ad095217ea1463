#pragma once

// How the trainer reads and writes each model family. architecture_table.cpp has the rows, and architecture.cpp has the
// code that all of them share.

#include "hub/json_settings.h"
#include "hub/model.h"
#include "hub/model_options.h"
#include "hub/rope_settings.h"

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
  const char* attention_dropout = "attention_dropout";
  const char* residual_dropout = nullptr;
};

/// A shape that `model.flavour` can name. `config.family` is not used.
struct Flavour {
  std::string name;
  DecoderConfig config;
  /// For a mixture of experts, the settings of config.json that differ from transformers' defaults and are not in
  /// `config`. Only the architecture that lists such a flavour can have it.
  nlohmann::json settings = nlohmann::json::object();
};

struct Architecture {
  std::string name;                ///< The value of `model.architecture`, and of `model_type` in config.json.
  std::string transformers_class;  ///< The value of `architectures` in config.json.
  Family family;
  /// transformers' defaults for the settings that a config.json leaves out, where they differ from Llama's. A
  /// config.json must give the sizes that are not here.
  nlohmann::json defaults = nlohmann::json::object();
  bool heads_must_divide_dim = false;  ///< Whether transformers 5 insists on that, even with a `head_dim`.
  int64_t ffn_per_dim = 3;             ///< The MLP's width in multiples of `dim`, when nothing else gives it.
  SettingNames names;
  RopeForm rope = RopeForm::Usual;
  std::vector<ModelOption> options;
  HubLayout tensors;
  /// The settings of config.json that braid implements only some values of, with those values.
  std::vector<std::pair<const char*, std::vector<nlohmann::json>>> fixed;
  std::vector<std::string> harmless;  ///< The settings of config.json that change nothing in training.
  /// The `model_type` of the multimodal models whose `text_config` is this architecture's, if there are any.
  std::string multimodal_name;
  std::vector<Flavour> flavours;

  bool has_rope() const { return family.positions == Family::Positions::Rope; }
  bool has_experts() const { return defaults.contains("num_experts_per_tok"); }
  /// Returns those `model` keys of a job that apply to this architecture, but not to every one.
  std::vector<std::string> own_keys() const;
  /// Returns the second names of sizes, such as Llama's where the family has others. transformers reads both names, and
  /// prefers these.
  std::vector<std::string> aliases() const;

  /// Returns the model that the job's `model` keys describe. Those keys change the flavour's shape, if there is one.
  Model from_keys(const Config& job, const Flavour* flavour) const;
  /// Returns the model of a config.json, with the job's changes to its vocabulary, RoPE and dropout. The settings that
  /// are left out of `settings` are added to it.
  Model from_settings(JsonSettings& settings, const Config& job) const;
};

const std::vector<Architecture>& architectures();

}  // namespace braid::train
