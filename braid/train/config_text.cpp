#include <braid/train/config.h>
#include <braid/train/fields.h>
#include <braid/train/toml.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

namespace braid::train {
namespace {

template <typename Scalar>
std::string toml_text(const Scalar& value) {
  return fmt::to_string(value);
}

std::string toml_text(const std::string& text) {
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

std::string toml_text(const Config::Path& path) { return toml_text(path.string()); }

template <typename Item>
std::string toml_text(const std::vector<Item>& items) {
  std::vector<std::string> texts;
  texts.reserve(items.size());
  for (const Item& item : items) texts.push_back(toml_text(item));
  return fmt::format("[{}]", fmt::join(texts, ", "));
}

}  // namespace

std::string to_toml(Config config) {
  std::string text;
  std::string section;
  for (const Field& field : fields(config)) {
    if (field.fallback.empty() && !config.given.contains(field.key)) continue;
    const size_t dot = field.key.find('.');
    if (section != field.key.substr(0, dot)) {
      section = field.key.substr(0, dot);
      text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", section);
    }
    const std::string value = std::visit([](const auto* target) { return toml_text(*target); }, field.target);
    text += fmt::format("{} = {}\n", field.key.substr(dot + 1), value);
  }
  return text;
}

std::map<std::string, std::string> shared_settings(Config config) {
  std::map<std::string, std::string> settings;
  for (const Field& field : fields(config)) {
    const bool is_path = std::holds_alternative<Config::Path*>(field.target) ||
                         std::holds_alternative<std::vector<Config::Path>*>(field.target);
    if (is_path || field.key == "parallel.interface" || field.key == "parallel.threads") continue;
    settings[field.key] = std::visit([](const auto* target) { return toml_text(*target); }, field.target);
  }
  return settings;
}

std::string describe_keys() {
  Config config;
  std::string text;
  for (const Field& field : fields(config)) {
    text +=
        fmt::format("  --{}{}\n      {}.", field.key, field.fallback.empty() ? "" : " = " + field.fallback, field.help);
    if (!field.choices.empty()) text += fmt::format(" One of {}.", fmt::join(field.choices, ", "));
    text += '\n';
  }
  return text;
}

std::string keys_as_markdown() {
  std::string text =
      "# Keys\n\n`braid keys` prints this page, and `braid train --help` lists the same. A blank default is explained "
      "in "
      "the meaning.\n\n| Key | Default | Meaning |\n|---|---|---|\n";
  Config config;
  for (const Field& field : fields(config)) {
    text += fmt::format("| `{}` | {} | {}{} |\n", field.key, field.fallback.empty() ? "" : "`" + field.fallback + "`",
                        field.help,
                        field.choices.empty() ? "" : fmt::format(". One of `{}`", fmt::join(field.choices, "`, `")));
  }
  return text;
}

}  // namespace braid::train
