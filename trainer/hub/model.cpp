#include <braid/checkpoint/checkpoint.h>

#include "hub/architecture.h"
#include "hub/hub_cache.h"
#include "hub/weights.h"
#include "support/console.h"
#include "support/files.h"
#include "support/json.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <sstream>

namespace braid::train {
namespace {

/// Settings with which transformers runs any model otherwise, each with the only value that braid has, as JSON.
constexpr std::pair<const char*, const char*> kFixedSettings[] = {
    {"is_causal", "true"}, {"is_encoder_decoder", "false"}, {"pruned_heads", "{}"}, {"transformers_weights", "null"}};

void refuse_foreign_keys(const Architecture& chosen, const Config& config) {
  for (const Architecture& other : architectures()) {
    for (const std::string& key : other.own_keys()) {
      if (!config.given.contains(key) || std::ranges::count(chosen.own_keys(), key) > 0) continue;
      throw UsageError("{} is for {}, but the model is a {}; remove it", key, other.name, chosen.name);
    }
  }
}

const Architecture& architecture_of_keys(const Config& config) {
  const auto& keys = config.model;
  if (keys.flavour.empty() && (keys.dim == 0 || keys.layers == 0 || keys.heads == 0)) {
    throw UsageError(
        "the job needs a model: set model.path, or model.flavour ({}), or all of model.dim, model.layers and "
        "model.heads",
        fmt::join(flavour_names(), ", "));
  }
  for (const Architecture& architecture : architectures()) {
    const bool has_flavour =
        keys.flavour.empty() || std::ranges::count(architecture.flavours, keys.flavour, &Flavour::name) > 0;
    if (has_flavour && (keys.architecture.empty() || keys.architecture == architecture.name)) return architecture;
  }
  throw UsageError("model.flavour {} is no {}; remove model.architecture", keys.flavour, keys.architecture);
}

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

/// The model that the config.json in `settings` describes, without weights. Errors name `origin`.
Model model_from_settings(const nlohmann::json& settings, const std::filesystem::path& origin, const Config& config) {
  try {
    const JsonSettings reader{settings};
    reader.require("quantization_config", nullptr);
    for (const auto& [key, only] : kFixedSettings) reader.require(key, nlohmann::json::parse(only));
    for (const Architecture& architecture : architectures()) {
      if (reader.get("model_type", "llama") != architecture.name) continue;
      refuse_foreign_keys(architecture, config);
      Model model = architecture.from_settings(reader, config);
      const nlohmann::json used = std::exchange(model.settings, settings);
      for (const std::string& alias : architecture.aliases()) model.settings.erase(alias);
      model.settings.update(used);

      std::vector<std::string> harmless = harmless_settings();
      harmless.insert(harmless.end(), architecture.harmless.begin(), architecture.harmless.end());
      if (const auto unknown = reader.unknown(harmless); !unknown.empty()) {
        model.notices.push_back(
            fmt::format("braid does not know these settings of config.json, and runs a plain {}: {}", architecture.name,
                        fmt::join(unknown, ", ")));
      }
      if (!reader.has("model_type"))
        model.notices.emplace_back("config.json has no model_type, and is read as a llama's");
      return model;
    }
    reader.refuse("model_type", fmt::format("one of {}", architecture_names()));
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", origin.string(), error.what());
  }
}

nlohmann::json read_json(const std::filesystem::path& file) {
  return detail::parse_json_object(detail::read_text(file), file);
}

void refuse_adapter(const std::filesystem::path& folder) {
  for (const char* file : {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    if (std::error_code absent; !exists(folder / file, absent)) continue;
    throw UsageError(
        "'{}' holds a PEFT adapter ({}), which braid cannot apply; save the result of PEFT's merge_and_unload() in a "
        "new folder, or move the adapter's files away to use the base model",
        folder.string(), file);
  }
}

Model open_hub_folder(const std::filesystem::path& folder, const Config& config) {
  Model model = model_from_settings(read_json(folder / "config.json"), folder / "config.json", config);
  model.folder = folder;
  std::ranges::move(weights_notices(folder), std::back_inserter(model.notices));
  if (has_tokenizer(folder)) model.tokenizer = read_tokenizer_files(folder);
  if (exists(folder / kGenerationFile)) model.settings[kGenerationSettings] = read_json(folder / kGenerationFile);
  return model;
}

/// The first checkpoints hold their model's config.json as it came, with settings that had no effect on their run.
/// Their weights are those of the model without these settings. Later checkpoints have none of them.
nlohmann::json without_ignored_settings(nlohmann::json saved) {
  for (const auto& [key, only] : kFixedSettings) saved.erase(key);
  for (const Architecture& architecture : architectures()) {
    if (JsonSettings{saved}.get("model_type", "llama") != architecture.name) continue;
    for (const std::string& alias : architecture.aliases()) {
      if (alias != "rope_parameters" || JsonSettings{saved}.has("rope_scaling")) saved.erase(alias);
    }
  }
  return saved;
}

Model open_checkpoint(const std::filesystem::path& folder, const Config& config) {
  std::string settings;
  std::string tokenizer;
  load_checkpoint(State().add(kSavedSettings, settings).add(kSavedTokenizer, tokenizer), folder, Group(),
                  {.allow_unread = true});
  nlohmann::json saved = without_ignored_settings(detail::parse_json_object(settings, folder));
  TokenizerFiles files = tokenizer_files_from_json(tokenizer, folder);
  // The first checkpoints keep generation_config.json among the tokenizer's files.
  if (const auto file = files.extract(kGenerationFile))
    saved.emplace(kGenerationSettings, detail::parse_json_object(file.mapped(), folder / kGenerationFile));

  Model model = model_from_settings(saved, folder, config);
  model.folder = folder;
  model.folder_is_checkpoint = true;
  model.tokenizer = std::move(files);
  return model;
}

Model open_newest_valid_checkpoint(const std::filesystem::path& root, const Config& config) {
  for (const int64_t step : Checkpoints::steps(root)) {
    try {
      StoredWeights(open_checkpoint(Checkpoints::folder(root, step), {})).verify();
    } catch (const UsageError& error) {
      detail::notice("passing over checkpoint step-{}: {}", step, error.what());
      continue;
    }
    return open_checkpoint(Checkpoints::folder(root, step), config);
  }
  throw UsageError("no checkpoint in '{}' is valid", root.string());
}

/// Refuses the keys that a config.json settles.
void refuse_shape_keys(const Config& config) {
  const std::set<std::string> allowed = {"model.path", "model.dropout", "model.rope_theta", "model.rope_scaling",
                                         "model.rope_factor"};
  for (const std::string& key : config.given) {
    if (!key.starts_with("model.") || allowed.contains(key)) continue;
    throw UsageError("{} cannot be set with model.path, whose config.json gives the shape; remove one of them", key);
  }
}

}  // namespace

std::vector<std::string> architecture_names() {
  std::vector<std::string> names;
  for (const Architecture& architecture : architectures()) names.push_back(architecture.name);
  return names;
}

std::vector<std::string> flavour_names() {
  std::vector<std::string> names;
  for (const Architecture& architecture : architectures()) {
    for (const Flavour& flavour : architecture.flavours) names.push_back(flavour.name);
  }
  return names;
}

size_t Model::kind_of(const std::string& layer) const {
  for (size_t kind = 0; kind < layer_kinds.size(); ++kind) {
    if (std::ranges::find(layer_kinds[kind].layers, layer) != layer_kinds[kind].layers.end()) return kind;
  }
  throw Error("the model reports no cost for its layer '{}'", layer);
}

void Model::raise_context(int64_t length) {
  if (length <= context || context_is_limit) return;
  settings["max_position_embeddings"] = context = length;
}

Model open_model(const std::filesystem::path& path, const Config& config) {
  std::error_code absent;
  const std::filesystem::path folder = !exists(path, absent) && is_hub_name(path) ? cached_hub_folder(path) : path;
  refuse_adapter(folder);
  const bool is_hub_folder = exists(folder / "config.json", absent);
  for (const auto& root : {folder / kCheckpointsFolder, folder}) {
    const std::vector<int64_t> steps = Checkpoints::steps(root);
    if (steps.empty()) continue;
    if (!is_hub_folder) return open_newest_valid_checkpoint(root, config);
    const auto is_braids = [&](int64_t step) { return is_checkpoint(Checkpoints::folder(root, step)); };
    if (std::ranges::none_of(steps, is_braids)) continue;
    throw UsageError(
        "'{}' holds two models: that of its config.json, and a run's checkpoints. Give '{}' for the run's, or move the "
        "checkpoints out of the folder",
        folder.string(), Checkpoints::folder(root, steps.front()).string());
  }
  if (is_hub_folder) return open_hub_folder(folder, config);
  if (is_checkpoint(folder)) return open_checkpoint(folder, config);
  throw UsageError("'{}' has no config.json and no checkpoint; give a Hugging Face folder, or a run's folder",
                   folder.string());
}

Model make_model(const Config& config) {
  if (config.model.path.empty()) {
    const Architecture& architecture = architecture_of_keys(config);
    refuse_foreign_keys(architecture, config);
    Model model = architecture.from_keys(config);
    model.settings.update({{"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
    return model;
  }
  refuse_shape_keys(config);
  Model model;
  try {
    model = open_model(config.model.path, config);
  } catch (const UsageError& error) {
    throw UsageError("model.path: {}", error.what());
  }
  if (config.data.tokenizer.empty())
    std::ranges::move(tokenizer_notices(model.tokenizer), std::back_inserter(model.notices));
  if (const int64_t length = config.training.seq_len; length > model.context && !model.context_is_limit) {
    model.notices.push_back(fmt::format(
        "training.seq_len is {0}, beyond the model's context of {1}, so its max_position_embeddings becomes {0}. "
        "model.rope_theta and model.rope_scaling stretch RoPE for a longer context",
        length, model.context));
    model.raise_context(length);
  }
  return model;
}

}  // namespace braid::train
