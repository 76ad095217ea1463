#pragma once

#include "config/settings.h"
#include "config/torchtitan_keys.h"

#include <map>
#include <string>
#include <vector>

namespace braid::train {

/// The settings of one of torchtitan's job files and of the command line, sorted by what braid can do with each.
class TorchtitanSettings {
 public:
  /// Leaves in both lists only the settings that are braid's as they stand, under braid's names. Throws one UsageError
  /// that lists every unknown key, and every setting that would change the result and that braid cannot follow.
  TorchtitanSettings(std::vector<Setting>& file, std::vector<Setting>& overrides);

  /// The version that has the most of the file's keys.
  TorchtitanVersion version() const { return versions_.front(); }

  bool has(const std::string& key) const { return usable_.contains(key); }
  bool is_option(const std::string& key) const { return has(key) && usable_.at(key).place.empty(); }

  /// The value of a key of either program, read as braid reads its own. `field` gives its range or its choices.
  template <typename T>
  T get(const std::string& key, T fallback, Field field = {.range = {-1, 1e9}}) const {
    if (!has(key)) return fallback;
    field.key = usable_.at(key).key;
    field.target = &fallback;
    apply_setting(usable_.at(key), {field}, "");
    return fallback;
  }
  int64_t count(const std::string& key, int64_t fallback) const { return get(key, fallback, {.range = {1, 1e9}}); }
  /// The first of `choices` is the default.
  std::string choice(const std::string& key, const std::vector<std::string>& choices) const {
    return get(key, choices.front(), {.choices = choices});
  }

  /// The version, the settings that were dropped, and the keys that have no bearing.
  std::vector<std::string> notices() const;

 private:
  /// A setting that braid takes no value from.
  struct Unused {
    Setting setting;
    TorchtitanKey row;
  };

  void sort(Setting setting, bool in_file, std::vector<Setting>& ours);
  void refuse_what_braid_lacks() const;

  std::vector<TorchtitanVersion> versions_;  // The versions that fit the file best.
  // Each map holds the last setting of a key.
  std::map<std::string, Setting> usable_;
  std::map<std::string, Unused> unused_;
};

}  // namespace braid::train
