#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

/// The YAML at the top of a data set's README.md, as the Hugging Face hub defines it. Empty if the README has none.
class Card {
 public:
  Card() = default;
  explicit Card(const std::filesystem::path& readme);

  /// Whether the card has one of these keys at its top level.
  bool has_any(std::initializer_list<std::string_view> keys) const;
  /// The names of the splits that its `data_files` list.
  std::vector<std::string> splits() const;
  /// The split whose `path` matches `file`, which is relative to the README's folder.
  std::optional<std::string> split_of(const std::filesystem::path& file) const;

 private:
  struct DataFiles {
    std::string split;
    std::vector<std::string> patterns;
  };

  std::string text_;
  std::vector<DataFiles> data_files_;
};

}  // namespace braid::data
