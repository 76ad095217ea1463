#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace braid::detail {

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};
/// A map in which a string_view can be looked up.
template <typename Value>
using ByText = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

/// Remembers the tokens of short keys, and forgets all of them when it is full.
class TokenCache {
 public:
  const std::vector<int32_t>* find(std::string_view key) const {
    const auto found = key.size() <= kLongestKey ? entries_.find(key) : entries_.end();
    return found == entries_.end() ? nullptr : &found->second;
  }

  void add(std::string_view key, std::span<const int32_t> tokens) {
    if (key.size() > kLongestKey) return;
    if (entries_.size() == kMostEntries) entries_.clear();
    entries_.emplace(key, std::vector(tokens.begin(), tokens.end()));
  }

 private:
  static constexpr size_t kLongestKey = 128;
  static constexpr size_t kMostEntries = 1 << 17;

  ByText<std::vector<int32_t>> entries_;
};

}  // namespace braid::detail
