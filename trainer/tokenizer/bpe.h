#pragma once

#include "tokenizer/token_cache.h"

#include <nlohmann/json.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace braid::detail {

/// Byte-pair encoding of single words: the `model` of a tokenizer.json.
///
/// Each character of a word becomes a first token, a "symbol", and neighbours are then merged in order of rank. A merge
/// joins the last character of one spelling to the first of another, and most pairs of characters are joined by none.
/// So the symbols fall into short runs that are merged one by one, even if a whole document is one word.
class Bpe {
 public:
  /// If it `takes_bytes`, each byte of a word is the character with which byte-level vocabularies spell it.
  Bpe(const nlohmann::json& model, bool takes_bytes);

  /// Takes time in O(n log r), for runs of length r. A character that has no token, no byte fallback and no `unk_token`
  /// is dropped, as the `tokenizers` package drops it.
  void encode(std::string_view word, std::vector<int32_t>& tokens);

  /// The spelling of each token in the vocabulary.
  const std::vector<std::string>& spellings() const { return tables_->spellings; }
  /// A spelling without its `continuing_subword_prefix` and `end_of_word_suffix`.
  std::string_view without_affixes(std::string_view spelling) const;

  /// False only if no merge can reach across the place between these tokens, whatever is around them.
  bool may_join(int32_t left, int32_t right) const;
  /// Whether the tokens of a run do not depend on the rest of its word.
  bool is_local() const { return is_local_; }

  /// How many bytes `encode` has dropped.
  int64_t dropped_bytes = 0;

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };
  /// The first and the last character of a spelling.
  struct Ends {
    uint32_t first = 0;
    uint32_t last = 0;
  };
  /// What only the constructor changes, and copies share.
  struct Tables {
    std::vector<std::string> spellings;
    ByText<int32_t> numbers;
    std::vector<int32_t> symbols;   // By code point, or by byte. Empty if there are affixes.
    std::vector<int32_t> fallback;  // By byte. Empty without byte fallback.
    std::unordered_map<uint64_t, Merge> merges;
    std::vector<Ends> ends;
    std::vector<bool> junctions;  // By a hash of the two characters: whether a merge joins them.
  };

  void read_vocabulary(const nlohmann::json& vocabulary);
  void read_merges(const nlohmann::json& merges);
  void read_fallback();

  int32_t find(std::string_view spelling) const;
  const Merge* find_merge(int32_t left, int32_t right) const;
  size_t junction(int32_t left, int32_t right) const;

  void append_symbols(std::string_view word, std::vector<int32_t>& tokens);
  std::string spelling_at(std::string_view word, size_t at, size_t bytes) const;
  bool append_fallback(std::string_view spelling, std::vector<int32_t>& tokens) const;
  std::span<const int32_t> merged(std::span<const int32_t> run);
  std::vector<int32_t> merge_all(std::span<const int32_t> run) const;

  bool takes_bytes_;
  std::string prefix_;
  std::string suffix_;
  std::optional<std::string> unknown_;
  bool fuses_unknown_;
  bool ignores_merges_;
  bool is_local_ = true;

  std::shared_ptr<Tables> tables_ = std::make_shared<Tables>();
  TokenCache runs_;
  std::vector<int32_t> last_merged_;
};

}  // namespace braid::detail
