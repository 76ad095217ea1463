#include "config/torchtitan_settings.h"

#include <braid/error.h>

#include "support/choices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace braid::train {
namespace {

std::string_view version_name(TorchtitanVersion version) {
  return std::array{"torchtitan of May 2024", "torchtitan 0.1", "torchtitan 0.2"}.at(static_cast<size_t>(version));
}

/// The versions that have the most of the file's keys, the one to read it as first. A file from between two releases
/// so counts as the nearer one.
std::vector<TorchtitanVersion> best_fitting_versions(const std::vector<Setting>& file) {
  const auto fit = [&file](TorchtitanVersion version) {
    return std::ranges::count_if(file, [version](const Setting& setting) {
      const TorchtitanKey* row = torchtitan_key(setting.key);
      return row != nullptr && row->versions.contains(version);
    });
  };
  std::vector versions = {TorchtitanVersion::V02, TorchtitanVersion::May2024, TorchtitanVersion::V01};
  const auto best = fit(std::ranges::max(versions, {}, fit));
  std::erase_if(versions, [&](TorchtitanVersion version) { return fit(version) < best; });
  // In a tie, a key that came after May 2024, such as those of [lr_scheduler], says more than one that was dropped
  // later.
  const bool has_later_key = std::ranges::any_of(file, [](const Setting& setting) {
    const TorchtitanKey* row = torchtitan_key(setting.key);
    return row != nullptr && !row->versions.contains(TorchtitanVersion::May2024);
  });
  if (versions.size() > 1 && has_later_key) std::erase(versions, TorchtitanVersion::May2024);
  return versions;
}

/// Whether the setting has one of the comma-separated `values`.
bool is_among(const Setting& setting, std::string_view values) {
  const std::string text = setting.list ? fmt::to_string(fmt::join(*setting.list, " ")) : setting.text;
  const std::string value = detail::lowercase(trimmed(text == "[]" ? "" : text));
  return setting.is_flat && ("," + detail::lowercase(values) + ",").find("," + value + ",") != std::string::npos;
}

}  // namespace

TorchtitanSettings::TorchtitanSettings(std::vector<Setting>& file, std::vector<Setting>& overrides)
    : versions_(best_fitting_versions(file)) {
  for (Setting& option : overrides) std::ranges::replace(option.key, '-', '_');
  for (std::vector<Setting>* source : {&file, &overrides}) {
    for (Setting& setting : std::exchange(*source, {})) sort(std::move(setting), source == &file, *source);
  }
  refuse_what_braid_lacks();
}

void TorchtitanSettings::sort(Setting setting, bool in_file, std::vector<Setting>& ours) {
  // In a file, three keys have braid's names and another meaning, or other values.
  static constexpr std::array kHomonyms = {TorchtitanKey{"training.dtype", {}, TorchtitanKey::Fate::Only, "float32"},
                                           TorchtitanKey{"optimizer.name", {}, TorchtitanKey::Fate::Only, "AdamW"},
                                           TorchtitanKey{"checkpoint.interval", {}, TorchtitanKey::Fate::Derived}};
  const TorchtitanKey* row = torchtitan_key(setting.key);
  for (const TorchtitanKey& homonym : kHomonyms) {
    if (in_file && homonym.key == setting.key) row = &homonym;
  }
  if (row != nullptr && row->fate == TorchtitanKey::Fate::Alias) row = torchtitan_key(row->ours);

  if (row == nullptr || row->fate == TorchtitanKey::Fate::Renamed) {
    if (row != nullptr) setting.key = row->ours;
    usable_[setting.key] = ours.emplace_back(setting);
  } else if (row->fate == TorchtitanKey::Fate::Derived) {
    usable_[std::string(row->key)] = setting;
  } else {
    unused_.insert_or_assign(setting.key, Unused{setting, *row});
  }
}

void TorchtitanSettings::refuse_what_braid_lacks() const {
  std::vector<std::string> faults;
  for (const auto& [key, entry] : unused_) {
    const std::string_view allowed = entry.row.ours;
    if (entry.row.fate != TorchtitanKey::Fate::Only || is_among(entry.setting, allowed)) continue;
    faults.push_back(fmt::format(
        "{}torchtitan's {} = {} would change the result, and braid does not have it; {}", entry.setting.place, key,
        entry.setting.text,
        allowed.empty() ? "leave it empty" : fmt::format("set it to {}", allowed.substr(0, allowed.find(',')))));
  }

  Config config;
  std::vector<std::string> keys;
  const std::vector<Field> table = fields(config);
  for (const Field& field : table) keys.push_back(field.key);
  for (const TorchtitanKey& row : torchtitan_keys()) keys.emplace_back(row.key);
  for (const auto& [key, setting] : usable_) {
    const auto takes = [&name = key](const Field& field) { return field.takes(name); };
    if (std::ranges::count(keys, key) == 0 && std::ranges::none_of(table, takes))
      faults.push_back(setting.place + describe_unknown_key(key, keys));
  }

  if (faults.size() == 1) throw UsageError("{}", faults.front());
  if (faults.empty()) return;
  throw UsageError("braid cannot follow {} settings of this job for {}:\n  {}", faults.size(), version_name(version()),
                   fmt::join(faults, "\n  "));
}

std::vector<std::string> TorchtitanSettings::notices() const {
  std::vector<std::string> notices = {fmt::format("the job file is read as one for {}", version_name(version()))};
  for (const TorchtitanVersion other : std::span(versions_).subspan(1)) {
    notices.front() += fmt::format("; its keys would also fit {}", version_name(other));
  }

  std::vector<std::string> dropped;
  std::vector<std::string> without_bearing;
  for (const auto& [key, entry] : unused_) {
    const auto& [setting, row] = entry;
    if (row.fate == TorchtitanKey::Fate::Only) continue;
    if (row.fate == TorchtitanKey::Fate::Dropped ? !is_among(setting, row.ours)
                                                 : row.key.ends_with('.') && is_among(setting, "true")) {
      dropped.push_back(setting.is_flat ? fmt::format("{} = {}", key, setting.text) : key);
    } else {
      without_bearing.push_back(key);
    }
  }
  if (!dropped.empty()) {
    notices.push_back(fmt::format("these settings are dropped, because braid does not do what they ask for: {}",
                                  fmt::join(dropped, ", ")));
  }
  if (!without_bearing.empty()) {
    notices.push_back(
        fmt::format("these keys of torchtitan's have no bearing here: {}", fmt::join(without_bearing, ", ")));
  }
  return notices;
}

}  // namespace braid::train
