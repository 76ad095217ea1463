#include <braid/base/files.h>
#include <braid/base/json.h>
#include <braid/checkpoint/checkpoint.h>
#include <braid/train/architecture.h>
#include <braid/train/hub_cache.h>
#include <braid/train/run_folder.h>
#include <braid/train/weights.h>

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::train {
namespace {

std::vector<Architecture> architectures() { return {llama_architecture(), gpt2_architecture()}; }

void refuse_foreign_keys(const Architecture& chosen, const Config& config) {
  for (const Architecture& other : architectures()) {
    for (const std::string& key : other.own_keys) {
      if (other.name == chosen.name || !config.given.contains(key)) continue;
      throw UsageError("{} is for {}, but the model is a {}; remove it", key, other.name, chosen.name);
    }
  }
}

Architecture architecture_of_keys(const Config& config) {
  const auto& keys = config.model;
  if (keys.flavour.empty() && (keys.dim == 0 || keys.layers == 0 || keys.heads == 0)) {
    throw UsageError(
        "the job needs a model: set model.path, or model.flavour ({}), or all of model.dim, model.layers and "
        "model.heads",
        fmt::join(flavour_names(), ", "));
  }
  for (const Architecture& architecture : architectures()) {
    const bool has_flavour = keys.flavour.empty() || std::ranges::count(architecture.flavours, keys.flavour) > 0;
    if (has_flavour && (keys.architecture.empty() || keys.architecture == architecture.name)) return architecture;
  }
  throw UsageError("model.flavour {} is no {}; remove model.architecture", keys.flavour, keys.architecture);
}

Model open_hub_folder(const std::filesystem::path& folder, const Config& config) {
  const auto file = folder / "config.json";
  Model model = model_from_settings(detail::parse_json_object(detail::read_text(file), file), file, config);
  model.folder = folder;
  if (exists(folder / kTokenizerFile)) model.tokenizer = read_tokenizer_files(folder);
  return model;
}

Model open_checkpoint(const std::filesystem::path& folder, const Config& config) {
  std::string settings;
  std::string tokenizer;
  load_checkpoint(State().add(kSavedSettings, settings).add(kSavedTokenizer, tokenizer), folder, Group(),
                  {.allow_unread = true});
  Model model = model_from_settings(detail::parse_json_object(settings, folder), folder, config);
  model.folder = folder;
  model.folder_is_checkpoint = true;
  model.tokenizer = detail::parse_json_object(tokenizer, folder).get<TokenizerFiles>();
  return model;
}

Model open_newest_sound_checkpoint(const std::filesystem::path& root, const Config& config) {
  for (const int64_t step : Checkpoints::steps(root)) {
    try {
      Model model = open_checkpoint(Checkpoints::folder(root, step), config);
      StoredWeights(model).verify();
      return model;
    } catch (const UsageError& error) {
      fmt::print(stderr, "braid: passing over checkpoint step-{}: {}\n", step, error.what());
    }
  }
  throw UsageError("no checkpoint in '{}' is sound", root.string());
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
    names.insert(names.end(), architecture.flavours.begin(), architecture.flavours.end());
  }
  return names;
}

Model model_from_settings(const nlohmann::json& settings, const std::filesystem::path& origin, const Config& config) {
  try {
    const JsonSettings reader{settings};
    reader.require("quantization_config", nullptr);
    for (const Architecture& architecture : architectures()) {
      if (reader.get("model_type", "llama") != architecture.name) continue;
      refuse_foreign_keys(architecture, config);
      Model model = architecture.from_settings(reader, config);
      const nlohmann::json changed = std::exchange(model.settings, settings);
      if (!changed.is_null()) model.settings.update(changed);
      return model;
    }
    reader.refuse("model_type", fmt::format("one of {}", architecture_names()));
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", origin.string(), error.what());
  }
}

Model open_model(const std::filesystem::path& path, const Config& config) {
  std::error_code absent;
  const std::filesystem::path folder = !exists(path, absent) && is_hub_name(path) ? cached_hub_folder(path) : path;
  if (exists(folder / "config.json", absent)) return open_hub_folder(folder, config);
  for (const auto& root : {folder / kCheckpointsFolder, folder}) {
    if (!Checkpoints::steps(root).empty()) return open_newest_sound_checkpoint(root, config);
  }
  if (exists(folder / detail::kManifestFile, absent)) return open_checkpoint(folder, config);
  throw UsageError(
      "'{}' has no config.json and no checkpoint; give a Hugging Face folder, or a run that had checkpoint.interval "
      "set",
      folder.string());
}

Model make_model(const Config& config) {
  if (config.model.path.empty()) {
    const Architecture architecture = architecture_of_keys(config);
    refuse_foreign_keys(architecture, config);
    return architecture.from_keys(config);
  }
  for (const std::string& key : config.given) {
    if (!key.starts_with("model.") || key == "model.path" || key == "model.dropout") continue;
    throw UsageError("{} cannot be set with model.path, whose config.json gives the shape; remove one of them", key);
  }
  try {
    return open_model(config.model.path, config);
  } catch (const UsageError& error) {
    throw UsageError("model.path: {}", error.what());
  }
}

}  // namespace braid::train
