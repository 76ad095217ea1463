#include "hub/model_description.h"

#include "hub/architecture.h"
#include "hub/quantization.h"
#include "hub/rope_scaling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <sstream>

namespace braid::train {
namespace {

/// Settings with which transformers runs any model otherwise, each with the only value that braid has, as JSON.
constexpr std::pair<const char*, const char*> kFixedSettings[] = {
    {"is_causal", "true"}, {"is_encoder_decoder", "false"}, {"pruned_heads", "{}"}, {"transformers_weights", "null"}};

/// The settings that the config.json of any model may have, and that change nothing in training: what describes the
/// file, what chooses among equal implementations or outputs, other tasks' heads, and defaults for generation.
std::vector<std::string> harmless_settings() {
  std::istringstream names(R"(
      _name_or_path name_or_path _commit_hash _from_model_config architectures transformers_version dtype torch_dtype
      tokenizer_class transformers.js_config generation_config initializer_range bos_token_id eos_token_id pad_token_id
      sep_token_id decoder_start_token_id
      _attn_implementation _attn_implementation_autoset attn_implementation chunk_size_feed_forward use_cache
      gradient_checkpointing output_attentions output_hidden_states output_past return_dict torchscript use_bfloat16
      tf_legacy_loss is_decoder tie_encoder_decoder
      id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params prefix
      max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
      typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
      num_return_sequences output_scores return_dict_in_generate forced_bos_token_id forced_eos_token_id
      remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens)");
  return {std::istream_iterator<std::string>(names), {}};
}

const Architecture* find_architecture(const nlohmann::json& name,
                                      std::string Architecture::* member = &Architecture::name) {
  const auto has_name = [&](const Architecture& row) { return !(row.*member).empty() && name == row.*member; };
  const auto found = std::ranges::find_if(architectures(), has_name);
  return found == architectures().end() ? nullptr : &*found;
}

const Architecture* architecture_of_key(const std::string& name) {
  const Architecture* row = find_architecture(name);
  return row != nullptr ? row : find_architecture(name, &Architecture::multimodal_name);
}

/// Returns the flavour with the architecture that lists it, or else no flavour and Llama.
std::pair<const Architecture*, const Flavour*> find_flavour(const std::string& name) {
  for (const Architecture& row : architectures()) {
    const auto found = std::ranges::find(row.flavours, name, &Flavour::name);
    if (found != row.flavours.end()) return {&row, &*found};
  }
  return {&architectures().front(), nullptr};
}

void refuse_foreign_keys(const Architecture& chosen, const Config& config) {
  for (const std::string& key : config.given) {
    std::vector<std::string> owners;
    for (const Architecture& row : architectures()) {
      if (std::ranges::count(row.own_keys(), key) > 0) owners.push_back(row.name);
    }
    if (owners.empty() || std::ranges::count(owners, chosen.name) > 0) continue;
    throw UsageError(
        "{} is for {}, but the architecture is {}; remove it, or choose a model of one of those (from scratch, with "
        "model.architecture)",
        key, fmt::join(owners, ", "), chosen.name);
  }
}

void refuse_fixed_settings(const JsonSettings& settings) {
  for (const auto& [key, only] : kFixedSettings) settings.require(key, nlohmann::json::parse(only));
}

/// Returns the config.json of the language model inside a multimodal one.
nlohmann::json text_settings(const Architecture& row, const JsonSettings& whole) {
  nlohmann::json text = whole.get("text_config", nlohmann::json::object());
  if (!text.is_object()) whole.refuse("text_config", "an object");
  text["model_type"] = row.name;
  for (const char* key : {"tie_word_embeddings", "bos_token_id", "eos_token_id"}) {
    if (whole.has(key)) text[key] = whole.object[key];
  }
  text.erase("final_logit_softcapping");  // The multimodal model's head has no cap.
  return text;
}

/// An error that quotes a default says so, since the user would look for that value in the file.
Model read_with_defaults(const Architecture& row, JsonSettings& reader, const Config& config) {
  const JsonSettings in_file = reader;
  try {
    return row.from_settings(reader, config);
  } catch (const UsageError& error) {
    const std::string_view message = error.what();
    for (const auto& item : row.defaults.items()) {
      if (in_file.has(item.key().c_str()) || !message.starts_with(item.key() + ' ')) continue;
      throw UsageError("{}. The file does not set {}, which therefore has transformers' default", message, item.key());
    }
    throw;
  }
}

Model model_of_architecture(const Architecture& row, const nlohmann::json& settings, const Config& config) {
  JsonSettings reader{settings};
  refuse_fixed_settings(reader);
  refuse_foreign_keys(row, config);
  const bool has_type = reader.has("model_type");
  const std::optional<ScaleBlock> scale_block = take_quantization(reader);
  Model model = read_with_defaults(row, reader, config);
  model.scale_block = scale_block;

  std::vector<std::string> harmless = harmless_settings();
  harmless.insert(harmless.end(), row.harmless.begin(), row.harmless.end());
  if (const auto unknown = reader.unknown(harmless); !unknown.empty()) {
    model.notices.push_back(
        fmt::format("these settings of config.json are unknown, so the model runs as a plain {}: {}", row.name,
                    fmt::join(unknown, ", ")));
  }
  if (!has_type) model.notices.emplace_back("config.json has no model_type, and is read as a llama's");
  return model;
}

}  // namespace

std::vector<std::string> architecture_names() {
  std::vector<std::string> names;
  for (const Architecture& architecture : architectures()) {
    names.push_back(architecture.name);
    if (!architecture.multimodal_name.empty()) names.push_back(architecture.multimodal_name);
  }
  return names;
}

std::vector<std::string> flavour_names() {
  std::vector<std::string> names;
  for (const Architecture& architecture : architectures()) {
    for (const Flavour& flavour : architecture.flavours) names.push_back(flavour.name);
  }
  return names;
}

bool flavour_suits(const std::string& flavour, const std::string& architecture) {
  const auto [owner, shape] = find_flavour(flavour);
  const Architecture* row = architecture_of_key(architecture);
  if (shape == nullptr || row == nullptr) return true;
  return owner->has_experts() ? row == owner : row->has_rope() == owner->has_rope();
}

Model model_from_keys(const Config& config) {
  const auto& keys = config.model;
  if (keys.flavour.empty() && (keys.dim == 0 || keys.layers == 0 || keys.heads == 0)) {
    throw UsageError(
        "the job needs a model: set model.path, or model.config, or model.flavour ({}), or all of model.dim, "
        "model.layers and model.heads",
        fmt::join(flavour_names(), ", "));
  }
  const auto [owner, flavour] = find_flavour(keys.flavour);
  const Architecture* chosen = architecture_of_key(keys.architecture);
  if (chosen == nullptr) chosen = owner;
  if (!flavour_suits(keys.flavour, keys.architecture)) {
    throw UsageError("model.flavour {} is no {}; remove model.architecture, or choose a flavour such as {}",
                     keys.flavour, keys.architecture,
                     (chosen->flavours.empty() ? architectures().front() : *chosen).flavours.front().name);
  }
  refuse_foreign_keys(*chosen, config);
  return chosen->from_keys(config, flavour);
}

Model model_from_settings(const nlohmann::json& settings, const std::filesystem::path& origin, const Config& config) {
  try {
    const JsonSettings reader{settings};
    refuse_fixed_settings(reader);
    const nlohmann::json type = reader.get("model_type", "llama");
    if (const Architecture* row = find_architecture(type)) return model_of_architecture(*row, settings, config);
    const Architecture* row = find_architecture(type, &Architecture::multimodal_name);
    if (row == nullptr) reader.refuse("model_type", fmt::format("one of {}", architecture_names()));
    reader.require(kQuantization, nullptr);
    Model model = model_of_architecture(*row, text_settings(*row, reader), config);
    model.is_part_of_multimodal = true;
    model.notices.push_back(fmt::format(
        "only the language model of this {} is read, as a {}. An export has no vision tower, and reads only text",
        row->multimodal_name, row->name));
    return model;
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", origin.string(), error.what());
  }
}

nlohmann::json without_ignored_settings(nlohmann::json saved) {
  for (const auto& [key, only] : kFixedSettings) saved.erase(key);
  const nlohmann::json type = JsonSettings{saved}.get("model_type", "llama");
  if (type == "llama") saved.erase(kOriginalContext);
  if (type == "llama" && JsonSettings{saved}.has("rope_scaling")) saved.erase("rope_parameters");
  if (const Architecture* row = find_architecture(type)) {
    for (const std::string& alias : row->aliases()) saved.erase(alias);
  }
  return saved;
}

}  // namespace braid::train
