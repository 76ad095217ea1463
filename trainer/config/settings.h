#pragma once

#include "config/fields.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::train {

/// A key as the user set it. Values from both sources become text, so that one reader judges them.
struct Setting {
  std::string key;
  std::string text;
  std::optional<std::vector<std::string>> list;  ///< From a file, where a comma in a string is only a comma.
  std::string place;                             ///< "job.toml:3: ", to begin a message.
  Config::Path folder;                           ///< What a path is relative to.
  bool has_value = true;
  bool is_flat = true;  ///< False for a date, or for a list of lists or tables.
};

/// The text of a TOML file, which messages call a `kind`. Throws a UsageError if it cannot be read, or is beyond the
/// limits.
std::string read_settings_text(const Config::Path& file, std::string_view kind);

/// The keys in the `text` of a TOML `file`. Throws a UsageError that names the file and the line.
std::vector<Setting> parse_settings(std::string_view text, const Config::Path& file);

/// A path as it is written in a job file. TOML holds only UTF-8, so any other byte is spelt `\xff`.
std::string escape_path(const Config::Path& path);

/// Moves the options in `arguments` to the result, and leaves the rest.
std::vector<Setting> take_overrides(std::vector<std::string>& arguments);

/// Stores a setting in its field's target. Throws a UsageError for a bad value, or an unknown key, for which it sends
/// the user to `reference`.
void apply_setting(const Setting& setting, const std::vector<Field>& table, std::string_view reference);

/// Gives each key of `config` its default, and then the last of its `settings`.
void apply_with_defaults(const std::vector<Setting>& settings, Config& config, const ModelChoices& models = {});

/// Says that `key` is none of `keys`, and guesses which was meant.
std::string describe_unknown_key(const std::string& key, const std::vector<std::string>& keys);

/// `text` without the spaces and tabs around it.
std::string_view trimmed(std::string_view text);

}  // namespace braid::train
