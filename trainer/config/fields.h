#pragma once

#include "config/config.h"

#include <limits>
#include <string>
#include <variant>
#include <vector>

namespace braid::train {

/// What a resumed run does about a key whose value differs from the checkpoint's.
enum class OnResume : uint8_t {
  Compared,   ///< A change is refused without job.allow_changes. This is the default.
  ByContent,  ///< What the key leads to is compared in its place: the model, or the tokens.
  Free,       ///< The key changes no number of the training.
};

/// One key of a job: all that parsing, printing, `--help` and resuming know about it.
struct Field {
  using Target =
      std::variant<bool*, int64_t*, double*, std::string*, Config::Path*, std::vector<std::string>*,
                   std::vector<Config::Path>*, std::vector<int64_t>*, std::vector<double>*, Config::NamedPaths*>;

  /// The numbers from `least` to `most`.
  struct Range {
    double least = 0;
    double most = std::numeric_limits<double>::max();
  };

  std::string key;
  Target target;
  std::string fallback;  ///< The default, as on the command line. Empty for none.
  std::string help;
  Range range;
  std::vector<std::string> choices;  ///< The values that a string may have. Empty for any.
  OnResume on_resume = OnResume::Compared;
  bool* is_auto = nullptr;  ///< Set for a number that may also be `auto`, and is then 1 until it is resolved.

  bool is_table() const { return std::holds_alternative<Config::NamedPaths*>(target); }

  /// Whether a setting of that key belongs to this field. A table has a key `KEY.NAME` for each of its entries.
  bool takes(const std::string& setting) const {
    return setting == key || (is_table() && setting.starts_with(key + "."));
  }

  bool holds_paths() const {
    return std::holds_alternative<Config::Path*>(target) ||
           std::holds_alternative<std::vector<Config::Path>*>(target) || is_table();
  }
};

/// The table of keys, bound to the members of `config`.
std::vector<Field> fields(Config& config, const ModelChoices& models = {});

}  // namespace braid::train
