#include "job/read_config.h"

#include <braid/error.h>

#include "config/settings.h"
#include "hub/model.h"
#include "job/elastic.h"
#include "job/torchtitan.h"
#include "support/paths.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::train {
namespace {

/// Whether `option` on the command line is another way to say what `key` says in the job file.
bool displaces(std::string_view option, std::string_view key) {
  using Keys = std::set<std::string_view>;
  static const Keys sizes = {
      "model.architecture",   "model.dim",          "model.layers",        "model.heads",          "model.kv_heads",
      "model.head_dim",       "model.ffn",          "model.experts",       "model.active_experts", "model.expert_ffn",
      "model.shared_experts", "model.dense_layers", "model.expert_groups", "model.active_groups",  "model.query_rank",
      "model.kv_rank",        "model.rope_dim",     "model.value_dim"};
  static const Keys rest_of_shape = {"model.flavour",  "model.vocabulary",     "model.positions",
                                     "model.norm_eps", "model.tie_embeddings", "model.sliding_window"};
  const auto is_source = [](std::string_view name) { return name == "model.path" || name == "model.config"; };
  if (is_source(option)) return sizes.contains(key) || rest_of_shape.contains(key) || (is_source(key) && key != option);
  if (option == "model.flavour") return sizes.contains(key) || is_source(key);
  if (option == "validation.path") return key == "validation.fraction";
  if (option == "validation.fraction") return key == "validation.path";
  if (option == "training.steps") return key == "training.epochs";
  if (option == "training.epochs") return key == "training.steps";
  if (option == "parallel.schedule_file") return key == "parallel.schedule";
  return option == "parallel.schedule" && key == "parallel.schedule_file";
}

/// Whether `option` chooses another model than the job `file` names, so that the file's model.revision does not apply.
bool replaces_model(const Setting& option, const Config& file) {
  if (option.key == "model.path") return !file.model.path.empty() && file.model.path != option.text;
  return option.key == "model.flavour" || option.key == "model.config";
}

/// Reads the job file only if `job_file_text` is not given.
Config load(std::vector<std::string> arguments, const std::optional<std::string>& job_file_text) {
  Config config{.arguments = arguments};
  std::vector<Setting> overrides = take_overrides(arguments);
  for (const Setting& option : overrides) {
    if (option.key == "job.config_file") arguments.push_back(option.text);
  }
  std::erase_if(overrides, [](const Setting& option) { return option.key == "job.config_file"; });
  if (arguments.size() != 1) {
    throw UsageError("expected one job file and then options, as in `JOB.toml [--section.key VALUE]...`, but got {}",
                     arguments.empty() ? "none" : fmt::format("{}", arguments));
  }
  arguments.front() = detail::expand_home(arguments.front());
  config.job_file = std::filesystem::absolute(arguments.front());
  config.job_file_text = job_file_text ? *job_file_text : read_settings_text(arguments.front(), "job file");
  std::vector<Setting> settings = parse_settings(config.job_file_text, arguments.front());
  Translation translation = translate_torchtitan(settings, overrides);
  config.notices = std::move(translation.notices);
  config.from_torchtitan = translation.is_torchtitans;

  // The file must be valid even where the command line replaces it.
  Config file_alone;
  apply_with_defaults(settings, file_alone, model_choices());

  // A flavour that the file's family can have changes only the shape.
  Config options_alone;
  apply_with_defaults(overrides, options_alone, model_choices());
  const bool keeps_family = flavour_suits(options_alone.model.flavour, file_alone.model.architecture);

  for (const Setting& option : overrides) {
    std::set<std::string> displaced;
    std::erase_if(settings, [&](const Setting& setting) {
      if (option.key == "model.flavour" && setting.key == "model.architecture" && keeps_family) return false;
      const bool is_displaced =
          displaces(option.key, setting.key) || (setting.key == "model.revision" && replaces_model(option, file_alone));
      if (is_displaced) displaced.insert(setting.key);
      return is_displaced;
    });
    if (!displaced.empty())
      config.notices.push_back(fmt::format("--{} replaces the job file's {}", option.key, fmt::join(displaced, ", ")));
    if (!config.overridden.insert(option.key).second &&
        (option.key == "data.path" || option.key == "validation.path")) {
      config.notices.push_back(fmt::format("--{} {} replaces the one before it; to join paths, put commas between them",
                                           option.key, option.text));
    }
  }
  settings.insert(settings.end(), overrides.begin(), overrides.end());
  apply_with_defaults(settings, config, model_choices());
  return config;
}

}  // namespace

Config load_config(std::vector<std::string> arguments) {
  Config config = load(std::move(arguments), std::nullopt);
  resolve_auto_degree(config);
  return config;
}

Config with_options(const Config& config, const std::vector<std::string>& options) {
  std::vector<std::string> arguments = config.arguments;
  arguments.insert(arguments.end(), options.begin(), options.end());
  Config extended = load(std::move(arguments), config.job_file_text);
  if (extended.parallel.dp_replicate_is_auto) extended.parallel.dp_replicate = config.parallel.dp_replicate;
  if (extended.parallel.dp_shard_is_auto) extended.parallel.dp_shard = config.parallel.dp_shard;
  extended.hub = config.hub;
  extended.gpus = config.gpus;
  return extended;
}

ModelChoices model_choices() { return {architecture_names(), flavour_names()}; }

}  // namespace braid::train
