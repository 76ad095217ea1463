#include <braid/base/error.h>
#include <braid/train/config.h>
#include <braid/train/settings.h>
#include <braid/train/torchtitan.h>

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::train {
namespace {

/// Whether `option` on the command line is another way to say what `key` says in the job file.
bool displaces(std::string_view option, std::string_view key) {
  if (option == "model.path" || option == "model.flavour") return key.starts_with("model.");
  if (option == "validation.path") return key == "validation.fraction";
  if (option == "validation.fraction") return key == "validation.path";
  if (option == "parallel.schedule_file") return key == "parallel.schedule";
  return option == "parallel.schedule" && key == "parallel.schedule_file";
}

}  // namespace

Config load_config(std::vector<std::string> arguments) {
  const std::vector<std::string> all_arguments = arguments;
  std::vector<Setting> overrides = take_overrides(arguments);
  for (const Setting& option : overrides) {
    if (option.key == "job.config_file") arguments.push_back(option.text);
  }
  std::erase_if(overrides, [](const Setting& option) { return option.key == "job.config_file"; });
  if (arguments.size() != 1) {
    throw UsageError("expected one job file and then options, as in `JOB.toml [--section.key VALUE]...`, but got {}",
                     arguments.empty() ? "none" : fmt::format("{}", arguments));
  }
  std::vector<Setting> settings = read_settings(arguments.front(), "job file");
  Translation translation = translate_torchtitan(settings, overrides);

  Config config;
  const std::vector<Field> table = fields(config);
  const auto apply = [&table](const Setting& setting) { apply_setting(setting, table, "`braid train --help`"); };
  // The file must be valid even where the command line replaces it.
  std::ranges::for_each(settings, apply);
  config = {.arguments = all_arguments,
            .notices = std::move(translation.notices),
            .from_torchtitan = translation.is_torchtitans};

  for (const Setting& option : overrides) {
    std::erase_if(settings, [&](const Setting& setting) { return displaces(option.key, setting.key); });
    config.overridden.insert(option.key);
  }
  settings.insert(settings.end(), overrides.begin(), overrides.end());
  for (const Field& field : table) {
    if (!field.fallback.empty()) apply({field.key, field.fallback, std::nullopt, "", std::filesystem::current_path()});
  }
  for (const Setting& setting : settings) {
    apply(setting);
    config.given.insert(setting.key);
  }
  return config;
}

}  // namespace braid::train
