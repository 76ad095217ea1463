#pragma once

#include "hub/model.h"

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace braid::train {

/// A config.json, or an object in one. Null stands for a setting's default. Each getter throws a UsageError that names
/// a setting that is missing or unfit.
struct JsonSettings {
  nlohmann::json object;
  mutable std::set<std::string> asked_for;  ///< The keys that have been looked up.

  bool has(const char* key) const {
    asked_for.insert(key);
    return object.contains(key) && !object[key].is_null();
  }
  nlohmann::json get(const char* key, const nlohmann::json& fallback) const {
    return has(key) ? object[key] : fallback;
  }

  int64_t size(const char* key, std::optional<int64_t> fallback = {}, int64_t most = 1 << 24) const;
  double number(const char* key, std::optional<double> fallback = {}) const;
  bool flag(const char* key, bool fallback) const;
  /// For a setting of which braid has `only` one value, the default.
  void require(const char* key, const nlohmann::json& only) const;
  [[noreturn]] void refuse(const char* key, std::string_view expected) const;

  /// The keys that have a value, but have not been looked up and are not `harmless`.
  std::vector<std::string> unknown(const std::vector<std::string>& harmless = {}) const;
};

/// How the trainer gets at one kind of model. Its name is the `model_type` of a config.json.
struct Architecture {
  std::string name;
  std::vector<std::string> flavours;
  std::vector<std::string> own_keys;  ///< The `model` keys that only it has.
  std::vector<std::string> harmless;  ///< Its settings in config.json that change nothing in training.
  std::vector<std::string> aliases;   ///< Other names of the settings that its models write.
  Model (*from_keys)(const Config& config);
  /// The `settings` of its result are only those that braid uses, with the values that it uses.
  Model (*from_settings)(const JsonSettings& settings, const Config& config);
};

Architecture llama_architecture();
Architecture gpt2_architecture();

/// Sets `setting` to `value` if the user gave `key`.
template <typename Setting, typename Value>
void change_if_given(const Config& config, const char* key, Setting& setting, const Value& value) {
  if (config.given.contains(key)) setting = value;
}

/// Applies the `model` keys that every architecture has.
template <typename Shape>
void apply_common_keys(const Config& config, Shape& shape) {
  const auto& keys = config.model;
  change_if_given(config, "model.vocabulary", shape.vocab_size, keys.vocabulary);
  change_if_given(config, "model.dim", shape.dim, keys.dim);
  change_if_given(config, "model.layers", shape.layers, keys.layers);
  change_if_given(config, "model.heads", shape.heads, keys.heads);
  change_if_given(config, "model.ffn", shape.ffn_dim, keys.ffn);
  change_if_given(config, "model.norm_eps", shape.norm_eps, keys.norm_eps);
  change_if_given(config, "model.tie_embeddings", shape.tied_head, keys.tie_embeddings);
}

}  // namespace braid::train
