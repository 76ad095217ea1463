#pragma once

#include <nlohmann/json.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace braid::detail {

/// Byte-pair encoding of single words: the `model` of a tokenizer.json.
class Bpe {
 public:
  explicit Bpe(const nlohmann::json& model);

  /// Takes time in O(n log n). A byte that the vocabulary lacks is dropped, as the `tokenizers` package drops it.
  void encode(std::string_view word, std::vector<int32_t>& tokens);

  /// The bytes of each token.
  const std::vector<std::string>& texts() const { return texts_; }
  /// Whether a token can stand for several bytes.
  bool joins_bytes() const { return !merges_.empty() || !whole_words_.empty(); }

  /// How many bytes `encode` has dropped.
  int64_t dropped_bytes = 0;

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  template <typename Value>
  using ByText = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

  const Merge* find_merge(int32_t left, int32_t right) const;
  std::vector<int32_t> merge_all(std::string_view word) const;

  std::vector<std::string> texts_;
  std::array<int32_t, 256> byte_tokens_{};
  bool lacks_bytes_ = false;
  std::unordered_map<uint64_t, Merge> merges_;
  ByText<int32_t> whole_words_;  // Only if they are taken without merging.
  ByText<std::vector<int32_t>> recent_;
};

}  // namespace braid::detail
