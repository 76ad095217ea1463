#include "hub/json_settings.h"

#include <braid/error.h>

#include <algorithm>
#include <cmath>

namespace braid::train {
namespace {

int64_t whole_setting(const JsonSettings& settings, const char* key, std::optional<int64_t> fallback, int64_t least,
                      int64_t most) {
  if (!settings.has(key) && fallback) return *fallback;
  const nlohmann::json value = settings.get(key, nullptr);
  const bool is_whole = value.is_number() && std::floor(value.get<double>()) == value.get<double>();
  if (!is_whole || value < least || value > most)
    settings.refuse(key, fmt::format("a whole number from {} to {}", least, most));
  return value.get<int64_t>();
}

}  // namespace

int64_t JsonSettings::size(const char* key, std::optional<int64_t> fallback, int64_t most) const {
  return whole_setting(*this, key, fallback, 1, most);
}

int64_t JsonSettings::count(const char* key, std::optional<int64_t> fallback) const {
  return whole_setting(*this, key, fallback, 0, 1 << 24);
}

double JsonSettings::number(const char* key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!get(key, nullptr).is_number()) refuse(key, "a number");
  return object[key].get<double>();
}

std::vector<double> JsonSettings::numbers(const char* key) const {
  const nlohmann::json list = get(key, nullptr);
  if (!list.is_array() || !std::ranges::all_of(list, &nlohmann::json::is_number)) refuse(key, "a list of numbers");
  return list.get<std::vector<double>>();
}

bool JsonSettings::flag(const char* key, bool fallback) const {
  if (!get(key, fallback).is_boolean()) refuse(key, "true or false");
  return get(key, fallback).get<bool>();
}

void JsonSettings::require(const char* key, const nlohmann::json& only) const {
  if (get(key, only) != only) refuse(key, fmt::format("{} for braid", only.dump()));
}

void JsonSettings::refuse(const char* key, std::string_view expected) const {
  throw UsageError("{} must be {}, but is {}", key, expected, has(key) ? object[key].dump() : "missing");
}

std::vector<std::string> JsonSettings::unknown(const std::vector<std::string>& harmless) const {
  std::vector<std::string> keys;
  for (const auto& item : object.items()) {
    if (!item.value().is_null() && !asked_for.contains(item.key()) && std::ranges::count(harmless, item.key()) == 0)
      keys.push_back(item.key());
  }
  return keys;
}

}  // namespace braid::train
