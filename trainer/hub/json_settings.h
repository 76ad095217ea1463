#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace braid::train {

/// A config.json, or an object in one. Null stands for a setting's default. Each getter throws a UsageError that names
/// a setting that is missing or unfit.
struct JsonSettings {
  nlohmann::json object;
  mutable std::set<std::string> asked_for;          ///< The keys that have been looked up.
  mutable std::vector<std::string> without_effect;  ///< The settings that a reader has found to have no effect.

  bool has(const char* key) const {
    asked_for.insert(key);
    return object.contains(key) && !object[key].is_null();
  }
  nlohmann::json get(const char* key, const nlohmann::json& fallback) const {
    return has(key) ? object[key] : fallback;
  }

  int64_t size(const char* key, std::optional<int64_t> fallback = {}, int64_t most = 1 << 24) const;
  /// A whole number that may be 0.
  int64_t count(const char* key, std::optional<int64_t> fallback = {}) const;
  double number(const char* key, std::optional<double> fallback = {}) const;
  std::vector<double> numbers(const char* key) const;
  bool flag(const char* key, bool fallback) const;
  /// Refuses the setting unless it is absent or has the value `only`, which is the only one that braid implements.
  void require(const char* key, const nlohmann::json& only) const;
  [[noreturn]] void refuse(const char* key, std::string_view expected) const;

  /// Returns the keys that have a value, but have not been looked up and are not `harmless`.
  std::vector<std::string> unknown(const std::vector<std::string>& harmless = {}) const;
};

}  // namespace braid::train
