#include "data/card.h"

#include <braid/error.h>

#include "data/walk.h"
#include "support/files.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

namespace braid::data {
namespace {

std::vector<YAML::Node> one_or_many(const YAML::Node& node) {
  return node.IsSequence() ? node.as<std::vector<YAML::Node>>() : std::vector{node};
}

/// Counts the text that `data_files` stand for, which YAML's aliases can make far longer than the card.
class ExpandedSize {
 public:
  void add(size_t bytes) {
    constexpr size_t kMostMib = 16;
    constexpr size_t kBytesOfEntry = 64;
    bytes_ += bytes + kBytesOfEntry;
    if (bytes_ > kMostMib << 20)
      throw YAML::Exception(YAML::Mark::null_mark(), fmt::format("they stand for more than {} MiB", kMostMib));
  }

 private:
  size_t bytes_ = 0;
};

// An entry of `data_files` is a pattern of the train split, or a `split` with one or several patterns as its `path`.
void add_patterns(const YAML::Node& config, std::vector<Card::Pattern>& patterns, ExpandedSize& size) {
  const std::filesystem::path folder = config["data_dir"].as<std::string>("");
  for (const YAML::Node& entry : one_or_many(config["data_files"])) {
    const std::string split = entry.IsMap() ? entry["split"].as<std::string>() : "train";
    size.add(split.size());
    for (const YAML::Node& path : one_or_many(entry.IsMap() ? entry["path"] : entry)) {
      const std::filesystem::path pattern = folder / path.as<std::string>();
      size.add(split.size() + pattern.native().size());
      patterns.push_back({split, pattern.lexically_normal()});
    }
  }
}

}  // namespace

Card::Card(const std::filesystem::path& readme) {
  const std::string text = detail::read_text(readme);
  if (!text.starts_with("---")) return;
  const std::string front_matter = text.substr(0, text.find("\n---"));
  try {
    const YAML::Node card = YAML::Load(front_matter);
    if (!card.IsMap()) return;
    for (const auto& item : card) keys_.insert(item.first.Scalar());
    if (!card["configs"]) return;
    lists_all_files_ = true;
    ExpandedSize size;
    for (const YAML::Node& config : one_or_many(card["configs"])) {
      const bool lists_files = config.IsMap() && config["data_files"];
      if (lists_files) add_patterns(config, patterns_, size);
      lists_all_files_ &= lists_files;
    }
  } catch (const YAML::Exception& error) {
    // Any other text between two lines of dashes is the README's prose.
    if (front_matter.find("data_files") == std::string::npos) return;
    throw UsageError("cannot read the data_files in '{}': {}; correct them, or name the files in place of their folder",
                     readme.string(), error.what());
  }
}

bool Card::has_any(std::initializer_list<std::string_view> keys) const {
  return std::ranges::any_of(keys, [this](std::string_view key) { return keys_.contains(key); });
}

std::set<std::string> Card::splits() const {
  std::set<std::string> names;
  for (const Pattern& pattern : patterns_) names.insert(pattern.split);
  return names;
}

std::set<std::string> Card::splits_of(const std::filesystem::path& file) const {
  std::set<std::string> names;
  for (const Pattern& pattern : patterns_) {
    if (matches_pattern(pattern.path, file)) names.insert(pattern.split);
  }
  return names;
}

}  // namespace braid::data
