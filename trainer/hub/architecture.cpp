#include "hub/architecture.h"

#include <braid/schedule/schedule.h>

#include "hub/rope_settings.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::train {
namespace {

/// The sizes that transformers also reads under Llama's names, which it prefers, if the family has other names for
/// them.
constexpr std::array kAliasedSizes = {&SettingNames::max_positions, &SettingNames::dim, &SettingNames::layers,
                                      &SettingNames::heads};

constexpr std::array kDropoutSettings = {std::pair(&SettingNames::embedding_dropout, &DecoderConfig::embedding_dropout),
                                         std::pair(&SettingNames::attention_dropout, &DecoderConfig::attention_dropout),
                                         std::pair(&SettingNames::residual_dropout, &DecoderConfig::residual_dropout)};

bool has_rope(const Architecture& row) { return row.defaults.family.positions == Family::Positions::Rope; }

bool has_dropout_settings(const Architecture& row) {
  return std::ranges::any_of(kDropoutSettings, [&](const auto& entry) { return row.names.*entry.first != nullptr; });
}

void put_setting(nlohmann::json& settings, const char* name, const nlohmann::json& value) {
  if (name != nullptr) settings[name] = value;
}

nlohmann::json shape_settings(const Architecture& row, const DecoderConfig& model) {
  nlohmann::json shape = {
      {"model_type", row.name}, {"vocab_size", model.vocab_size}, {"tie_word_embeddings", model.tied_head}};
  put_setting(shape, row.names.dim, model.dim);
  put_setting(shape, row.names.layers, model.layers);
  put_setting(shape, row.names.heads, model.heads);
  put_setting(shape, row.names.kv_heads, model.kv_heads);
  put_setting(shape, row.names.head_dim, model.head_dim);
  put_setting(shape, row.names.ffn_dim, model.ffn_dim);
  if (!has_rope(row)) put_setting(shape, row.names.max_positions, model.max_positions);
  return shape;
}

/// Fills in the model's `adjustable` and `settings`.
void record_settings(const Architecture& row, Model& model) {
  const DecoderConfig& decoder = model.decoder;
  model.settings = model.shape;
  model.settings["architectures"] = nlohmann::json::array({row.transformers_class});
  model.settings[row.names.max_positions] = decoder.max_positions;
  model.settings[row.names.norm_eps] = model.adjustable["model.norm_eps"] = decoder.norm_eps;
  if (has_rope(row)) {
    model.settings.update(rope_settings(decoder));
    model.adjustable.update(adjustable_rope_settings(decoder));
  }
  const nlohmann::json padding = decoder.padding_token ? nlohmann::json(*decoder.padding_token) : nlohmann::json();
  put_setting(model.settings, row.names.padding_token, padding);
  put_setting(model.adjustable, row.names.padding_token, padding);

  if (!has_dropout_settings(row)) return;
  nlohmann::json dropouts;
  for (const auto& [name, value] : kDropoutSettings) put_setting(dropouts, row.names.*name, decoder.*value);
  model.settings.update(dropouts);
  const bool all_equal = std::count(dropouts.begin(), dropouts.end(), dropouts.front()) == std::ssize(dropouts);
  model.adjustable["model.dropout"] = all_equal ? dropouts.front() : dropouts;
}

Model describe_model(const Architecture& row, DecoderConfig decoder, const Config& job) {
  for (const auto& [name, value] : kDropoutSettings) {
    if (row.names.*name != nullptr && job.given.contains("model.dropout")) decoder.*value = job.model.dropout;
  }
  if (decoder.ffn_dim == 0) decoder.ffn_dim = row.ffn_per_dim * decoder.dim;
  decoder.seq_len = job.training.seq_len;
  decoder = decoder.resolved();

  const std::string kv_heads = row.names.kv_heads != nullptr ? fmt::format(", {} KV heads", decoder.kv_heads) : "";
  Model model{.decoder = decoder,
              .layer_kinds = decoder_costs(decoder),
              .hub_layout = row.tensors,
              .description = fmt::format("{} of {} layers, dim {}, {} heads{}, FFN {}, vocabulary {}",
                                         decoder.family.name, decoder.layers, decoder.dim, decoder.heads, kv_heads,
                                         decoder.ffn_dim, decoder.vocab_size),
              .vocabulary = decoder.vocab_size,
              .context = decoder.max_positions,
              .context_is_limit = !has_rope(row),
              .shape = shape_settings(row, decoder)};
  model.parameter_count = parameter_count(model.layer_kinds);
  record_settings(row, model);
  return model;
}

DecoderConfig read_sizes(const Architecture& row, const JsonSettings& settings) {
  constexpr int64_t kLargestSize = 1 << 24;
  const SettingNames& names = row.names;
  const bool has_default_sizes = row.defaults.dim > 0;
  const auto or_default = [&](int64_t value) { return has_default_sizes ? std::optional(value) : std::nullopt; };
  const auto aliased = [&](const char* SettingNames::* name, std::optional<int64_t> fallback, int64_t most) {
    return settings.size(SettingNames().*name, settings.size(names.*name, fallback, most), most);
  };

  DecoderConfig model = row.defaults;
  model.vocab_size = settings.size("vocab_size", or_default(model.vocab_size));
  model.dim = aliased(&SettingNames::dim, or_default(model.dim), kLargestSize);
  model.layers = aliased(&SettingNames::layers, or_default(model.layers), schedule::kMaxStages);
  model.heads = aliased(&SettingNames::heads, or_default(model.heads), kLargestSize);
  if (names.kv_heads != nullptr) model.kv_heads = settings.size(names.kv_heads, model.kv_heads);
  if (names.head_dim != nullptr) model.head_dim = settings.size(names.head_dim, model.head_dim);
  model.ffn_dim = settings.size(names.ffn_dim, or_default(model.ffn_dim));
  model.max_positions =
      aliased(&SettingNames::max_positions, model.max_positions, has_rope(row) ? int64_t{1} << 31 : kLargestSize);
  return model;
}

}  // namespace

std::vector<std::string> Architecture::own_keys() const {
  std::vector<std::string> keys;
  if (names.kv_heads != nullptr) keys.emplace_back("model.kv_heads");
  if (names.head_dim != nullptr) keys.emplace_back("model.head_dim");
  if (has_rope(*this)) {
    keys.insert(keys.end(), {"model.rope_theta", "model.rope_scaling", "model.rope_factor"});
  } else {
    keys.emplace_back("model.positions");
  }
  if (has_dropout_settings(*this)) keys.emplace_back("model.dropout");
  return keys;
}

std::vector<std::string> Architecture::aliases() const {
  std::vector<std::string> all;
  if (has_rope(*this)) all = {"rope_parameters", "original_max_position_embeddings"};
  for (const auto name : kAliasedSizes) {
    if (const std::string usual = SettingNames().*name; usual != names.*name) all.push_back(usual);
  }
  return all;
}

Model Architecture::from_keys(const Config& job) const {
  const auto& keys = job.model;
  DecoderConfig model{.vocab_size = 256, .tied_head = defaults.tied_head};
  for (const auto& [name, value] : kDropoutSettings) model.*value = defaults.*value;
  const auto flavour = std::ranges::find(flavours, keys.flavour, &Flavour::name);
  if (flavour != flavours.end()) model = flavour->config;
  model.family = defaults.family;
  if (model.max_positions == 0) model.max_positions = job.training.seq_len;

  const auto apply = [&job](const char* key, auto& setting, const auto& value) {
    if (job.given.contains(key)) setting = value;
  };
  apply("model.vocabulary", model.vocab_size, keys.vocabulary);
  apply("model.dim", model.dim, keys.dim);
  apply("model.layers", model.layers, keys.layers);
  apply("model.heads", model.heads, keys.heads);
  apply("model.kv_heads", model.kv_heads, keys.kv_heads);
  apply("model.head_dim", model.head_dim, keys.head_dim);
  apply("model.ffn", model.ffn_dim, keys.ffn);
  apply("model.positions", model.max_positions, keys.positions);
  apply("model.norm_eps", model.norm_eps, keys.norm_eps);
  apply("model.tie_embeddings", model.tied_head, keys.tie_embeddings);
  if (has_rope(*this)) apply_rope_keys(job, RopeScaling().original_seq_len, model);
  return describe_model(*this, model, job);
}

Model Architecture::from_settings(const JsonSettings& settings, const Config& job) const {
  for (const auto& [name, values] : fixed) {
    if (std::ranges::count(values, settings.get(name, values.front())) == 0) settings.require(name, values.front());
  }
  DecoderConfig decoder = read_sizes(*this, settings);
  decoder.norm_eps = settings.number(names.norm_eps, decoder.norm_eps);
  decoder.tied_head = settings.flag("tie_word_embeddings", decoder.tied_head);
  for (const auto& [name, value] : kDropoutSettings) {
    if (names.*name != nullptr) decoder.*value = settings.number(names.*name, decoder.*value);
  }
  std::vector<std::string> unused;
  if (has_rope(*this)) {
    unused = read_rope_settings(settings, decoder);
    apply_rope_keys(job, decoder.max_positions, decoder);
  }

  // As in torch.nn.Embedding, a negative index counts from the end.
  const nlohmann::json padding =
      names.padding_token != nullptr ? settings.get(names.padding_token, nullptr) : nlohmann::json();
  if (padding.is_number_integer() && padding >= -decoder.vocab_size && padding < decoder.vocab_size) {
    decoder.padding_token = (padding.get<int64_t>() + decoder.vocab_size) % decoder.vocab_size;
  } else if (!padding.is_null()) {
    unused.push_back(fmt::format("{} ({} is no row of the embedding)", names.padding_token, padding.dump()));
  }

  Model model = describe_model(*this, decoder, job);
  if (decoder.padding_token) model.settings[names.padding_token] = padding;
  if (!unused.empty())
    model.notices.push_back(fmt::format("these settings of config.json have no effect: {}", fmt::join(unused, ", ")));
  return model;
}

}  // namespace braid::train
