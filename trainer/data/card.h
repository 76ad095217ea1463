#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

/// The YAML at the top of a data set's README.md, as the Hugging Face hub defines it. Empty if the README has none.
class Card {
 public:
  Card() = default;
  /// Throws a UsageError if the card has `data_files` in a form that the hub does not define.
  explicit Card(const std::filesystem::path& readme);

  /// Whether the card has one of these keys at its top level.
  bool has_any(std::initializer_list<std::string_view> keys) const;
  /// The names of the splits that its `data_files` list.
  std::set<std::string> splits() const;
  /// The splits, of all configurations, whose `path` matches `file`, which is relative to the README's folder.
  std::set<std::string> splits_of(const std::filesystem::path& file) const;
  /// Whether every configuration has `data_files`, so that a file that matches none is no data.
  bool lists_all_files() const { return lists_all_files_; }

  struct Pattern {
    std::string split;
    std::filesystem::path path;
  };

 private:
  std::set<std::string, std::less<>> keys_;
  std::vector<Pattern> patterns_;
  bool lists_all_files_ = false;
};

}  // namespace braid::data
