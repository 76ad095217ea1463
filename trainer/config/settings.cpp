#include "config/settings.h"

#include <braid/error.h>

#include "config/hub_name.h"
#include "config/toml.h"
#include "support/choices.h"
#include "support/files.h"
#include "support/paths.h"
#include "support/place.h"
#include "support/unicode.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

namespace braid::train {
namespace {

std::vector<std::string> comma_separated(std::string_view text) {
  std::vector<std::string> items;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find(',', at), text.size());
    const std::string_view item = trimmed(text.substr(at, end - at));
    if (!item.empty()) items.emplace_back(item);
    at = end + 1;
  }
  return items;
}

template <typename Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// The inverse of `escape_path`.
std::string unescape_path(std::string_view text) {
  std::string path;
  while (!text.empty()) {
    uint8_t byte = 0;
    const bool is_escape = text.size() >= 4 && text.starts_with("\\x") &&
                           std::from_chars(text.data() + 2, text.data() + 4, byte, 16).ptr == text.data() + 4 &&
                           (byte >= 0x80 || byte == '\\');
    path += is_escape ? static_cast<char>(byte) : text.front();
    text.remove_prefix(is_escape ? 4 : 1);
  }
  return path;
}

/// Whether a path begins with an environment variable, as in `$HOME/runs` or `${SCRATCH}/runs`.
bool starts_with_variable(const std::string& path) {
  std::string name = path.substr(0, path.find('/'));
  std::erase_if(name, [](char letter) { return letter == '{' || letter == '}'; });
  return name.starts_with('$') && !detail::variable(name.c_str() + 1).empty();
}

/// Stores a setting in a field's target.
struct ValueReader {
  const Field& field;
  const Setting& setting;

  double number(std::string_view kind) const {
    const std::optional<double> value = whole_text_as<double>(trimmed(setting.text));
    if (!value || !std::isfinite(*value)) refuse(kind);
    if (*value < field.range.least) refuse(fmt::format("at least {}", field.range.least));
    if (*value > field.range.most) refuse(fmt::format("at most {}", field.range.most));
    return *value;
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    throw UsageError("{} must be {}, not '{}'", field.key, expected, setting.text);
  }

  Config::Path resolve(const std::string& text) const {
    std::string path = setting.list ? unescape_path(text) : text;
    const Config::Path whole = setting.folder / detail::expand_home(path);
    const bool takes_names =
        field.key == "model.path" || field.key == "data.tokenizer" || field.key == "data.chat_template";
    if (path.empty() || (takes_names && is_hub_name(path) && !exists(symlink_status(whole)))) return path;
    if (starts_with_variable(path) && !exists(whole))
      refuse("a path without environment variables, which braid does not expand");
    // A link to a file keeps its own name and neighbours, as those in the Hugging Face cache must.
    if (is_regular_file(whole)) return canonical(whole.parent_path()) / whole.filename();
    const Config::Path resolved = weakly_canonical(whole);
    return resolved.has_filename() ? resolved : resolved.parent_path();
  }

  void operator()(double* target) const { *target = number("a finite number"); }

  void operator()(int64_t* target) const {
    if (field.is_auto != nullptr) {
      *field.is_auto = strcasecmp(std::string(trimmed(setting.text)).c_str(), "auto") == 0;
      *target = 1;
      if (*field.is_auto) return;
    }
    // 1e4 and 16.0 are whole numbers too, as far as a double is exact.
    constexpr double kLargestExact = 0x1p53;
    const double value = number(field.is_auto != nullptr ? "a whole number or auto" : "a whole number");
    const std::optional<int64_t> exact = whole_text_as<int64_t>(trimmed(setting.text));
    if (!exact && (value != std::floor(value) || value > kLargestExact)) refuse("a whole number of at most 63 bits");
    *target = exact ? *exact : static_cast<int64_t>(value);
  }

  void operator()(bool* target) const {
    *target = detail::choose(field.key, trimmed(setting.text), {"false", "true"}) == 1;
  }

  void operator()(std::string* target) const {
    *target = field.choices.empty() ? setting.text
                                    : field.choices[detail::choose(field.key, trimmed(setting.text), field.choices)];
  }

  void operator()(Config::Path* target) const {
    if (setting.list && setting.list->size() != 1) refuse("one path");
    if (setting.text.empty() && !field.fallback.empty()) refuse("a path");
    *target = resolve(setting.list ? setting.list->front() : setting.text);
  }

  void operator()(std::vector<std::string>* target) const {
    *target = comma_separated(setting.list ? fmt::to_string(fmt::join(*setting.list, ",")) : setting.text);
  }

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  void operator()(std::vector<Number>* target) const {
    std::vector<std::string> items;
    (*this)(&items);
    target->clear();
    for (const std::string& item : items) ValueReader{field, {.text = item}}(&target->emplace_back());
  }
  void operator()(std::vector<Config::Path>* target) const {
    target->clear();
    std::error_code absent;
    const bool one_file =
        !setting.list && !setting.text.empty() && exists(setting.folder / detail::expand_home(setting.text), absent);
    const auto paths = one_file ? std::vector{setting.text} : setting.list.value_or(comma_separated(setting.text));
    for (const std::string& path : paths) target->push_back(resolve(path));
  }

  void operator()(Config::NamedPaths* target) const {
    const std::string name = setting.key.substr(std::min(field.key.size() + 1, setting.key.size()));
    const auto fits = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || std::strchr("_-.", letter) != nullptr;
    };
    if (name.empty() || !std::ranges::all_of(name, fits) || name.find('\0') != std::string::npos) {
      throw UsageError(
          "'{0}' needs a name of letters, digits, '_', '-' and '.' for each set, as in {1}.code = \"code.jsonl\"",
          setting.key, field.key);
    }
    (*this)(&(*target)[name]);
    if (setting.text.empty() || (*target)[name].empty()) target->erase(name);
  }
};

std::optional<std::string> scalar_text(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* integer = node.as_integer()) return fmt::to_string(integer->get());
  if (const auto* real = node.as_floating_point()) return fmt::to_string(real->get());
  if (const auto* flag = node.as_boolean()) return fmt::to_string(flag->get());
  return std::nullopt;
}

void add_settings(const toml::table& table, const std::string& prefix, const Config::Path& file,
                  std::vector<Setting>& settings) {
  for (const auto& [name, node] : table) {
    const std::string key = prefix + std::string(name.str());
    if (const auto* inner = node.as_table()) {
      add_settings(*inner, key + ".", file, settings);
      continue;
    }
    Setting setting{key, "", std::vector<std::string>(),
                    fmt::format("{}:{}: ", file.string(), node.source().begin.line),
                    std::filesystem::absolute(file).parent_path()};
    const auto add = [&](const toml::node& item) {
      const std::optional<std::string> text = scalar_text(item);
      setting.is_flat &= text.has_value();
      setting.list->push_back(text.value_or(""));
    };
    if (const auto* items = node.as_array()) {
      for (const toml::node& item : *items) add(item);
      setting.text = fmt::format("[{}]", fmt::join(*setting.list, ", "));
    } else {
      add(node);
      setting.text = setting.list->front();
    }
    settings.push_back(std::move(setting));
  }
}

/// toml++ limits the nesting of values, but would follow a dotted key until its stack ends.
void check_dots(std::string_view text, const Config::Path& file) {
  constexpr int kMostDots = 4096;
  int line = 1;
  int dots = 0;
  for (const char letter : text) {
    line += letter == '\n' ? 1 : 0;
    dots = letter == '\n' || letter == '=' ? 0 : dots + (letter == '.' ? 1 : 0);
    if (dots > kMostDots)
      throw UsageError("{}:{}: a line may have at most {} dots; break it up", file.string(), line, kMostDots);
  }
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::string escape_path(const Config::Path& path) {
  std::string escaped;
  for (std::string_view rest = path.native(); !rest.empty();) {
    const size_t bytes = rest.starts_with("\\x") ? 0 : detail::first_character(rest).bytes;
    escaped += bytes > 0 ? std::string(rest.substr(0, bytes)) : fmt::format("\\x{:02x}", static_cast<uint8_t>(rest[0]));
    rest.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return escaped;
}

std::string describe_unknown_key(const std::string& key, const std::vector<std::string>& keys) {
  // A right name in the wrong section is nearer than any misspelling.
  std::string name = "." + key.substr(key.rfind('.') + 1);
  // The names that TRL, PEFT, transformers and torchtitan have for braid's keys.
  static const std::map<std::string, std::string> kOthersNames = {{".learning_rate", ".lr"},
                                                                  {".max_length", ".seq_len"},
                                                                  {".max_seq_length", ".seq_len"},
                                                                  {".num_train_epochs", ".epochs"},
                                                                  {".max_steps", "training.steps"},
                                                                  {".max_grad_norm", ".max_norm"},
                                                                  {".per_device_train_batch_size", ".microbatch"},
                                                                  {".gradient_accumulation_steps", ".global_batch"},
                                                                  {".gradient_checkpointing", ".recompute"},
                                                                  {".output_dir", ".output"},
                                                                  {".lora_r", ".rank"},
                                                                  {".r", ".rank"},
                                                                  {".lora_alpha", ".alpha"},
                                                                  {".target_modules", ".targets"},
                                                                  {".num_experts", ".experts"},
                                                                  {".num_local_experts", ".experts"},
                                                                  {".num_experts_per_tok", ".active_experts"},
                                                                  {".moe_intermediate_size", ".expert_ffn"},
                                                                  {".router_aux_loss_coef", ".balance_loss"},
                                                                  {".context_parallel_degree", ".cp"},
                                                                  {".expert_parallel_degree", ".ep"},
                                                                  {".tensor_parallel_degree", ".tp"},
                                                                  {".pipeline_parallel_degree", ".pp"}};
  if (kOthersNames.contains(name)) name = kOthersNames.at(name);
  std::vector<std::string> guesses;
  std::ranges::copy_if(keys, std::back_inserter(guesses), [&](const auto& known) { return known.ends_with(name); });
  if (guesses.empty()) guesses.emplace_back(detail::nearest(key, keys));
  return fmt::format("unknown key '{}'; did you mean '{}'?", key, fmt::join(guesses, "' or '"));
}

void apply_setting(const Setting& setting, const std::vector<Field>& table, std::string_view reference) {
  try {
    const auto field = std::ranges::find_if(table, [&](const Field& known) { return known.takes(setting.key); });
    if (field == table.end()) {
      std::vector<std::string> keys;
      for (const Field& known : table) keys.push_back(known.key);
      throw UsageError("{} {} lists the keys", describe_unknown_key(setting.key, keys), reference);
    }
    if (!setting.has_value) throw UsageError("--{} needs a value after it", setting.key);
    if (!setting.is_flat)
      throw UsageError("{} must be a string, a number, true, false or a list of strings", setting.key);
    std::visit(ValueReader{*field, setting}, field->target);
  } catch (const UsageError& error) {
    throw UsageError("{}{}", setting.place, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    throw UsageError("{}{} = '{}': {}", setting.place, setting.key, setting.text, error.code().message());
  }
}

void apply_with_defaults(const std::vector<Setting>& settings, Config& config, const ModelChoices& models) {
  const std::vector<Field> table = fields(config, models);
  const auto apply = [&](const Setting& setting) { apply_setting(setting, table, "`braid train --help`"); };
  for (const Field& field : table) {
    if (!field.fallback.empty()) apply({field.key, field.fallback, std::nullopt, "", std::filesystem::current_path()});
  }
  for (const Setting& setting : settings) {
    apply(setting);
    config.given.insert(setting.key);
  }
}

std::string read_settings_text(const Config::Path& file, std::string_view kind) {
  constexpr size_t kLargest = 1 << 20;
  std::error_code error;
  const size_t size = std::filesystem::file_size(file, error);
  if (error) throw UsageError("cannot read the {} '{}': {}", kind, file.string(), error.message());
  if (size > kLargest) throw UsageError("'{}' is larger than 1 MB, which no {} is", file.string(), kind);
  std::string text = detail::read_text(file);
  check_dots(text, file);
  return text;
}

std::vector<Setting> parse_settings(std::string_view text, const Config::Path& file) {
  std::vector<Setting> settings;
  try {
    add_settings(toml::parse(text), "", file, settings);
  } catch (const toml::parse_error& failure) {
    throw UsageError("{}:{}: bad TOML: {}", file.string(), failure.source().begin.line, failure.description());
  }
  return settings;
}

std::vector<Setting> take_overrides(std::vector<std::string>& arguments) {
  std::vector<Setting> settings;
  std::vector<std::string> rest;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (!argument.starts_with("--")) {
      rest.push_back(argument);
      continue;
    }
    const size_t equals = argument.find('=');
    Setting setting{argument.substr(0, equals).substr(2), "", std::nullopt, "", std::filesystem::current_path()};
    if (equals != std::string::npos) {
      setting.text = argument.substr(equals + 1);
    } else if (i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      setting.text = arguments[++i];
    } else {
      setting.has_value = false;
    }
    settings.push_back(std::move(setting));
  }
  arguments = std::move(rest);
  return settings;
}

}  // namespace braid::train
