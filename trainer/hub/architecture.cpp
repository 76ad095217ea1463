#include "hub/architecture.h"

#include <braid/schedule/schedule.h>

#include "hub/expert_settings.h"
#include "hub/latent_settings.h"
#include "hub/rope_scaling.h"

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

/// For these settings, null means that the model has no such thing. For the others it stands for the default.
constexpr std::array<std::string_view, 8> kNullMeansNone = {
    "num_key_value_heads", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping",
    "pad_token_id",        "q_lora_rank",    "norm_topk_prob",         "rope_interleave"};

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
  if (!row.has_rope()) put_setting(shape, row.names.max_positions, model.max_positions);
  for (const ModelOption& option : row.options) {
    if (option.is_shape) option.write(model, shape);
  }
  return shape;
}

/// Fills in the model's `adjustable`, and writes all that braid uses into its `settings`.
void record_settings(const Architecture& row, Model& model) {
  const DecoderConfig& decoder = model.decoder;
  for (const ModelOption& option : row.options) {
    if (!option.is_shape) option.write(decoder, model.adjustable);
  }
  const nlohmann::json padding = decoder.padding_token ? nlohmann::json(*decoder.padding_token) : nlohmann::json();
  put_setting(model.adjustable, row.names.padding_token, padding);
  nlohmann::json dropouts;
  for (const auto& [name, value] : kDropoutSettings) put_setting(dropouts, row.names.*name, decoder.*value);

  nlohmann::json& settings = model.settings;
  for (const std::string& alias : row.aliases()) settings.erase(alias);
  for (const nlohmann::json& part : {model.shape, model.adjustable, dropouts}) {
    if (part.is_object()) settings.update(part);
  }
  settings["architectures"] = nlohmann::json::array({row.transformers_class});
  settings[row.names.max_positions] = decoder.max_positions;
  settings[row.names.norm_eps] = model.adjustable["model.norm_eps"] = decoder.norm_eps;
  if (decoder.experts)
    settings[kBalanceLoss] = model.adjustable["model.balance_loss"] = decoder.experts->routing.balance_loss;
  const bool all_equal = std::count(dropouts.begin(), dropouts.end(), dropouts.front()) == std::ssize(dropouts);
  model.adjustable["model.dropout"] = all_equal ? dropouts.front() : dropouts;
  if (!row.has_rope()) return;
  if (auto notice = write_rope_settings(row.rope, decoder, settings)) model.notices.push_back(std::move(*notice));
  model.adjustable.update(adjustable_rope_settings(decoder));
}

/// `model` is resolved, and so has no experts if its settings leave no block with them.
void apply_balance_keys(const Config& job, DecoderConfig& model) {
  for (const char* key : {"model.balance_loss", "model.bias_update_rate"}) {
    if (!model.experts && job.given.contains(key))
      throw UsageError("{} is set, but no layer of this model has experts; remove it", key);
  }
  if (model.experts && job.given.contains("model.balance_loss"))
    model.experts->routing.balance_loss = job.model.balance_loss;
}

std::string describe_sizes(const Architecture& row, const DecoderConfig& model) {
  std::vector<std::string> sizes = {fmt::format("{} of {} layers", model.family.name, model.layers),
                                    fmt::format("dim {}", model.dim), fmt::format("{} heads", model.heads)};
  if (row.names.kv_heads != nullptr) sizes.push_back(fmt::format("{} KV heads", model.kv_heads));
  if (model.latent_attention) sizes.push_back(fmt::format("KV rank {}", model.latent_attention->key_value_rank));
  if (!model.experts || std::ranges::count(model.experts->routed_blocks, false) > 0)
    sizes.push_back(fmt::format("FFN {}", model.ffn_dim));
  if (model.experts) sizes.push_back(describe_experts(*model.experts));
  return fmt::format("{}, vocabulary {}", fmt::join(sizes, ", "), model.vocab_size);
}

/// `settings` is the config.json that the model's own is made from.
Model describe_model(const Architecture& row, DecoderConfig decoder, const nlohmann::json& settings,
                     const Config& job) {
  for (const auto& [name, value] : kDropoutSettings) {
    if (row.names.*name != nullptr && job.given.contains("model.dropout")) decoder.*value = job.model.dropout;
  }
  if (decoder.ffn_dim == 0) decoder.ffn_dim = row.ffn_per_dim * decoder.dim;
  decoder.seq_len = job.training.seq_len;
  decoder = decoder.resolved();
  apply_balance_keys(job, decoder);
  const bool scales_rope = !job.model.rope_scaling.empty() && job.model.rope_scaling != "none";
  if (scales_rope && decoder.sliding_rope && std::ranges::count(decoder.sliding_blocks, false) == 0) {
    throw UsageError(
        "model.rope_scaling is for the layers with full attention, but all {} layers of this {} slide; remove it",
        decoder.layers, row.name);
  }

  Model model{.decoder = decoder,
              .layer_kinds = decoder_costs(decoder),
              .hub_layout = row.tensors,
              .description = describe_sizes(row, decoder),
              .vocabulary = decoder.vocab_size,
              .stored_vocabulary = decoder.vocab_size,
              .context = decoder.max_positions,
              .context_is_limit = !row.has_rope(),
              .shape = shape_settings(row, decoder),
              .settings = settings};
  model.parameter_count = parameter_count(model.layer_kinds);
  record_settings(row, model);
  if (row.heads_must_divide_dim && decoder.dim % decoder.heads != 0) {
    model.notices.push_back(fmt::format(
        "transformers 5 cannot load this {}, because its dim of {} is not a multiple of its {} heads; for a model that "
        "it loads, change model.dim or model.heads",
        row.name, decoder.dim, decoder.heads));
  }
  return model;
}

DecoderConfig read_sizes(const Architecture& row, const JsonSettings& settings) {
  constexpr int64_t kLargestSize = 1 << 24;
  constexpr int64_t kLlamaContext = 2048;
  const SettingNames& names = row.names;
  const auto aliased = [&](const char* SettingNames::* name, int64_t most, std::optional<int64_t> fallback = {}) {
    return settings.size(SettingNames().*name, settings.size(names.*name, fallback, most), most);
  };

  DecoderConfig model{.family = row.family};
  model.vocab_size = settings.size("vocab_size");
  model.dim = aliased(&SettingNames::dim, kLargestSize);
  model.layers = aliased(&SettingNames::layers, schedule::kMaxStages);
  model.heads = aliased(&SettingNames::heads, kLargestSize);
  if (names.kv_heads != nullptr) model.kv_heads = settings.size(names.kv_heads, 0);
  if (names.head_dim != nullptr) model.head_dim = settings.size(names.head_dim, 0);
  model.ffn_dim = row.defaults.contains(names.ffn_dim) ? settings.size(names.ffn_dim, 0) : settings.size(names.ffn_dim);
  model.max_positions =
      aliased(&SettingNames::max_positions, row.has_rope() ? int64_t{1} << 31 : kLargestSize, kLlamaContext);
  return model;
}

/// Reads what a family has besides its sizes.
void read_options(const Architecture& row, const JsonSettings& settings, DecoderConfig& model) {
  for (const auto& [name, value] : kDropoutSettings) {
    if (row.names.*name != nullptr) model.*value = settings.number(row.names.*name, 0);
  }
  for (const ModelOption& option : row.options) option.read(settings, model);
}

/// As in torch.nn.Embedding, a negative index counts from the end of the `stored` rows.
void read_padding_token(const char* name, const JsonSettings& settings, int64_t stored, DecoderConfig& model) {
  const nlohmann::json padding = settings.get(name, nullptr);
  if (padding.is_number_integer() && padding >= -std::min(stored, model.vocab_size) && padding < model.vocab_size) {
    model.padding_token = padding.get<int64_t>() + (padding < 0 ? std::min(stored, model.vocab_size) : 0);
  } else if (!padding.is_null()) {
    settings.without_effect.push_back(fmt::format("{} ({} is no row of the embedding)", name, padding.dump()));
  }
}

/// The config.json of a model that starts from keys, before its sizes are known.
nlohmann::json settings_from_keys(const Architecture& row, const Config& job, const Flavour* flavour) {
  nlohmann::json settings = row.defaults;
  if (flavour != nullptr) settings.update(flavour->settings);
  settings.update({{"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
  if (!job.given.contains("model.sliding_window")) return settings;
  const int64_t window = job.model.sliding_window;
  settings["sliding_window"] = window > 0 ? nlohmann::json(window) : nlohmann::json();
  if (settings.contains("use_sliding_window")) settings["use_sliding_window"] = true;
  if (settings.contains("max_window_layers")) settings["max_window_layers"] = 0;
  return settings;
}

}  // namespace

std::vector<std::string> Architecture::own_keys() const {
  std::vector<std::string> keys;
  if (names.kv_heads != nullptr) keys.emplace_back("model.kv_heads");
  if (names.head_dim != nullptr) keys.emplace_back("model.head_dim");
  if (defaults.contains("sliding_window")) keys.emplace_back("model.sliding_window");
  for (const ModelOption& option : options) keys.insert(keys.end(), option.keys.begin(), option.keys.end());
  if (has_rope()) {
    keys.insert(keys.end(), {"model.rope_theta", "model.rope_scaling", "model.rope_factor"});
  } else {
    keys.emplace_back("model.positions");
  }
  return keys;
}

std::vector<std::string> Architecture::aliases() const {
  std::vector<std::string> all;
  for (const auto name : kAliasedSizes) {
    if (const std::string usual = SettingNames().*name; usual != names.*name) all.push_back(usual);
  }
  for (const ModelOption& option : options) {
    if (option.alias != nullptr) all.emplace_back(option.alias);
  }
  return all;
}

Model Architecture::from_keys(const Config& job, const Flavour* flavour) const {
  const auto& keys = job.model;
  JsonSettings settings{settings_from_keys(*this, job, flavour)};
  DecoderConfig model = flavour != nullptr ? flavour->config : DecoderConfig{.vocab_size = 256};
  model.tied_head |= settings.flag("tie_word_embeddings", false);
  model.family = family;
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
  if (model.ffn_dim == 0) model.ffn_dim = ffn_per_dim * model.dim;
  read_options(*this, settings, model);
  // transformers' defaults suit only its default sizes.
  model.attention_scale.reset();
  const bool keeps_sizes = std::ranges::count(flavours, keys.flavour, &Flavour::name) > 0;
  if (model.latent_attention) apply_latent_keys(job, keeps_sizes, model);
  const auto notices = model.experts ? apply_expert_keys(job, keeps_sizes, model) : std::vector<std::string>();
  if (has_rope()) {
    if (rope == RopeForm::Gemma3) model.sliding_rope = Rope();
    if (rope == RopeForm::Olmo3) model.sliding_rope = Rope{.theta = model.rope_theta};
    apply_rope_keys(rope, job, RopeScaling().original_seq_len, model);
  }

  if (!settings.has("sliding_window") && defaults.contains("sliding_window"))
    settings.object["sliding_window"] = defaults["sliding_window"];
  if (settings.has(kOriginalContext)) settings.object[kOriginalContext] = model.max_positions;
  Model described = describe_model(*this, model, settings.object, job);
  described.notices.insert(described.notices.end(), notices.begin(), notices.end());
  if (keys.sliding_window > 0 && !described.decoder.has_sliding_block()) {
    throw UsageError("model.sliding_window is set, but a {} of {} layers has no sliding layer; remove it", name,
                     model.layers);
  }
  return described;
}

Model Architecture::from_settings(JsonSettings& settings, const Config& job) const {
  for (const auto& item : defaults.items()) {
    nlohmann::json& value = *settings.object.emplace(item.key(), item.value()).first;
    if (value.is_null() && std::ranges::count(kNullMeansNone, item.key()) == 0) value = item.value();
  }
  for (const auto& [name, values] : fixed) {
    if (std::ranges::count(values, settings.get(name, values.front())) == 0) settings.require(name, values.front());
  }
  DecoderConfig decoder = read_sizes(*this, settings);
  const int64_t stored_vocabulary = decoder.vocab_size;
  if (job.given.contains("model.vocabulary")) decoder.vocab_size = job.model.vocabulary;
  decoder.norm_eps = settings.number(names.norm_eps, 1e-6);
  decoder.tied_head = settings.flag("tie_word_embeddings", false);
  read_options(*this, settings, decoder);
  if (names.padding_token != nullptr) read_padding_token(names.padding_token, settings, stored_vocabulary, decoder);
  if (has_rope()) {
    read_rope_settings(rope, settings, decoder);
    apply_rope_keys(rope, job, decoder.max_positions, decoder);
  }

  // The weights of multi-token prediction are not read, so no export has them.
  constexpr const char* kPrediction = "num_nextn_predict_layers";
  const int64_t prediction_layers = defaults.contains(kPrediction) ? settings.count(kPrediction) : 0;
  if (prediction_layers > 0) settings.object[kPrediction] = 0;

  Model model = describe_model(*this, decoder, settings.object, job);
  if (defaults.contains(kPrediction)) model.prediction_layers = std::max<int64_t>(prediction_layers, 1);
  model.stored_vocabulary = stored_vocabulary;
  if (!settings.without_effect.empty()) {
    model.notices.push_back(
        fmt::format("these settings of config.json have no effect: {}", fmt::join(settings.without_effect, ", ")));
  }
  return model;
}

}  // namespace braid::train
