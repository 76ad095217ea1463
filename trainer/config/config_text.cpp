#include "config/config.h"
#include "config/fields.h"
#include "config/settings.h"
#include "config/toml.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

namespace braid::train {
namespace {

template <typename Scalar>
toml::value<Scalar> toml_node(const Scalar& value) {
  return toml::value<Scalar>(value);
}

toml::value<std::string> toml_node(const Config::Path& path) { return toml_node(escape_path(path)); }

template <typename Item>
toml::array toml_node(const std::vector<Item>& items) {
  toml::array array;
  for (const Item& item : items) array.push_back(toml_node(item));
  return array;
}

template <typename Value>
std::string toml_text(const Value& value) {
  std::ostringstream text;
  text << toml::toml_formatter(toml_node(value),
                               toml::format_flags::allow_unicode_strings | toml::format_flags::indent_array_elements);
  return text.str();
}

/// toml++ would write 0.0008 as 0.00080000000000000004.
std::string toml_text(double value) { return fmt::to_string(value); }

std::string toml_text(const std::vector<double>& values) { return fmt::format("[ {} ]", fmt::join(values, ", ")); }

std::string toml_text(const Config::NamedPaths& table) {
  std::vector<std::string> entries;
  for (const auto& [name, paths] : table) entries.push_back(fmt::format("{} = {}", toml_text(name), toml_text(paths)));
  return fmt::format("{{ {} }}", fmt::join(entries, ", "));
}

bool is_unset(const Field& field, const Config& config) {
  if (field.is_table()) return std::get<Config::NamedPaths*>(field.target)->empty();
  if (field.key == "training.steps") return config.given.contains("training.epochs");
  return field.fallback.empty() && !config.given.contains(field.key);
}

std::string value_text(const Field& field, const Config& config) {
  if (field.is_auto != nullptr && *field.is_auto) return toml_text(std::string("auto"));
  return is_unset(field, config) ? "unset"
                                 : std::visit([](const auto* target) { return toml_text(*target); }, field.target);
}

}  // namespace

std::string to_toml(Config config) {
  std::string text;
  std::string section;
  for (const Field& field : fields(config)) {
    if (is_unset(field, config)) continue;
    const size_t dot = field.key.find('.');
    if (section != field.key.substr(0, dot)) {
      section = field.key.substr(0, dot);
      text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", section);
    }
    text += fmt::format("{} = {}\n", field.key.substr(dot + 1), value_text(field, config));
  }
  return text;
}

Config from_toml(std::string_view text, const Config::Path& origin) {
  Config config;
  std::vector<Setting> settings = parse_settings(text, origin);
  for (const Field& field : fields(config)) {
    if (field.holds_paths()) std::erase_if(settings, [&](const Setting& setting) { return field.takes(setting.key); });
  }
  apply_with_defaults(settings, config);
  return config;
}

std::map<std::string, std::string> shared_settings(Config config) {
  std::map<std::string, std::string> settings;
  for (const Field& field : fields(config)) {
    if (field.holds_paths() || field.key == "parallel.interface" || field.key == "parallel.threads") continue;
    settings[field.key] = value_text(field, config);
  }
  return settings;
}

std::map<std::string, std::string> compared_settings(Config config) {
  std::map<std::string, std::string> settings;
  for (const Field& field : fields(config)) {
    if (field.on_resume == OnResume::Compared) settings[field.key] = value_text(field, config);
  }
  return settings;
}

std::map<std::string, std::string> content_settings(Config config) {
  std::map<std::string, std::string> settings;
  for (const Field& field : fields(config)) {
    if (field.on_resume != OnResume::ByContent || is_unset(field, config) || field.key == "model.revision") continue;
    settings[field.key] = field.holds_paths() ? "" : value_text(field, config);
  }
  return settings;
}

std::string describe_keys(const ModelChoices& models) {
  Config config;
  std::string text;
  for (const Field& field : fields(config, models)) {
    text +=
        fmt::format("  --{}{}\n      {}.", field.key, field.fallback.empty() ? "" : " = " + field.fallback, field.help);
    if (!field.choices.empty()) text += fmt::format(" One of {}.", fmt::join(field.choices, ", "));
    text += '\n';
  }
  return text;
}

std::string keys_as_markdown(const ModelChoices& models) {
  std::string text =
      "# Keys\n\n`braid keys` prints this page, and `braid train --help` lists the same keys. Where the default is "
      "blank, the meaning says what applies.\nA [resumed run](checkpoints.md#resuming) may change the keys that are "
      "marked free.\n\n"
      "| Key | Default | Meaning | On resume |\n|---|---|---|---|\n";
  Config config;
  for (const Field& field : fields(config, models)) {
    text += fmt::format("| `{}` | {} | {}{} | {} |\n", field.key,
                        field.fallback.empty() ? "" : "`" + field.fallback + "`", field.help,
                        field.choices.empty() ? "" : fmt::format(". One of `{}`", fmt::join(field.choices, "`, `")),
                        field.on_resume == OnResume::Free ? "free" : "");
  }
  return text;
}

}  // namespace braid::train
