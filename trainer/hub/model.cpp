#include <braid/checkpoint/checkpoint.h>

#include "hub/adapters.h"
#include "hub/model_description.h"
#include "hub/weights.h"
#include "support/console.h"
#include "support/files.h"
#include "support/json.h"

#include <algorithm>
#include <iterator>

namespace braid::train {
namespace {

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
  std::ranges::move(weights_notices(model), std::back_inserter(model.notices));
  if (has_tokenizer(folder)) model.tokenizer = read_tokenizer_files(folder);
  if (exists(folder / kGenerationFile)) model.settings[kGenerationSettings] = read_json(folder / kGenerationFile);
  return model;
}

Model read_checkpoint(const std::filesystem::path& folder, const Config& config) {
  return open_checkpoint(folder, CheckpointTexts::read(folder), config);
}

Model open_newest_valid_checkpoint(const std::filesystem::path& root, const Config& config) {
  for (const int64_t step : Checkpoints::steps(root)) {
    try {
      StoredWeights(read_checkpoint(Checkpoints::folder(root, step), {})).verify();
    } catch (const UsageError& error) {
      detail::notice("passing over checkpoint step-{}: {}", step, error.what());
      continue;
    }
    return read_checkpoint(Checkpoints::folder(root, step), config);
  }
  throw UsageError("no checkpoint in '{}' is valid", root.string());
}

/// Refuses the keys that a config.json settles.
void refuse_shape_keys(const Config& config, const std::string& source) {
  const std::set<std::string> allowed = {source,
                                         "model.vocabulary",
                                         "model.dropout",
                                         "model.rope_theta",
                                         "model.rope_scaling",
                                         "model.rope_factor",
                                         "model.balance_loss",
                                         "model.bias_update_rate"};
  for (const std::string& key : config.given) {
    if (!key.starts_with("model.") || key == "model.revision" || allowed.contains(key)) continue;
    throw UsageError("{} cannot be set with {}, whose config.json gives the shape; remove one of them", key, source);
  }
}

Model model_of_config_key(const Config& config) {
  const std::filesystem::path& path = config.model.config;
  std::error_code absent;
  const std::filesystem::path file = is_directory(path, absent) ? path / "config.json" : path;
  return model_from_settings(read_json(file), file, config);
}

Model model_of_path_key(const Config& config) {
  Model model = open_model(config.model_path(), config);
  if (model.vocabulary < model.stored_vocabulary) {
    throw UsageError("the model has {} tokens, and model.vocabulary = {} can only add to them; remove that key",
                     model.stored_vocabulary, model.vocabulary);
  }
  if (model.vocabulary > model.stored_vocabulary) {
    model.notices.push_back(
        fmt::format("the vocabulary grows from {} tokens to {}; each new row starts as the mean of the others",
                    model.stored_vocabulary, model.vocabulary));
  }
  if (config.data.tokenizer.empty())
    std::ranges::move(tokenizer_notices(model.tokenizer), std::back_inserter(model.notices));
  return model;
}

void fit_context(Model& model, int64_t length) {
  if (length <= model.context || model.context_is_limit) return;
  std::string effect = fmt::format(", so its max_position_embeddings becomes {}", length);
  if (model.has_longrope())
    effect = ". Its max_position_embeddings stays, because LongRoPE's attention factor follows from that";
  if (!model.decoder.rope_scaling)
    effect += ". model.rope_theta and model.rope_scaling stretch RoPE for a longer context";
  model.notices.push_back(
      fmt::format("training.seq_len is {}, beyond the model's context of {}{}", length, model.context, effect));
  model.raise_context(length);
}

Model model_of_model_keys(const Config& config) {
  const bool has_weights = !config.model.path.empty();
  if (!has_weights && config.model.config.empty()) return model_from_keys(config);
  const std::string source = has_weights ? "model.path" : "model.config";
  refuse_shape_keys(config, source);
  try {
    Model model = has_weights ? model_of_path_key(config) : model_of_config_key(config);
    fit_context(model, config.training.seq_len);
    return model;
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", source, error.what());
  }
}

}  // namespace

CheckpointTexts CheckpointTexts::read(const std::filesystem::path& folder, State more) {
  CheckpointTexts texts{read_annotations(folder)};
  load_checkpoint(more.add(kSavedSettings, texts.settings).add(kSavedTokenizer, texts.tokenizer), folder, Group(),
                  {.allow_unread = true});
  return texts;
}

Model open_checkpoint(const std::filesystem::path& folder, const CheckpointTexts& texts, const Config& config) {
  nlohmann::json saved = without_ignored_settings(detail::parse_json_object(texts.settings, folder));
  TokenizerFiles files = tokenizer_files_from_json(texts.tokenizer, folder);
  // The first checkpoints keep generation_config.json among the tokenizer's files.
  if (const auto file = files.extract(kGenerationFile))
    saved.emplace(kGenerationSettings, detail::parse_json_object(file.mapped(), folder / kGenerationFile));

  Model model = model_from_settings(saved, folder, config);
  model.folder = folder;
  model.folder_is_checkpoint = true;
  model.trained_on_chats = texts.annotations.contains(kChatsAnnotation);
  model.saved_adapters = read_saved_adapters(folder, texts.annotations);
  model.tokenizer = std::move(files);
  return model;
}

size_t Model::kind_of(const std::string& layer) const {
  for (size_t kind = 0; kind < layer_kinds.size(); ++kind) {
    if (std::ranges::find(layer_kinds[kind].layers, layer) != layer_kinds[kind].layers.end()) return kind;
  }
  throw Error("the model reports no cost for its layer '{}'", layer);
}

void Model::raise_context(int64_t length) {
  if (length <= context || context_is_limit || has_longrope()) return;
  settings["max_position_embeddings"] = context = length;
}

void check_config_file(const std::filesystem::path& file, const Config& config) {
  refuse_shape_keys(config, "model.path");
  model_from_settings(read_json(file), file, config);
}

Model open_model(const std::filesystem::path& folder, const Config& config) {
  std::error_code absent;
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
  if (is_checkpoint(folder)) return read_checkpoint(folder, config);
  throw UsageError("'{}' has no config.json and no checkpoint; give a Hugging Face folder, or a run's folder",
                   folder.string());
}

Model make_model(const Config& config) {
  Model model = model_of_model_keys(config);
  describe_adapters(model, config);
  return model;
}

}  // namespace braid::train
