#pragma once

#include "tokenizer/piece.h"

#include <nlohmann/json.hpp>

#include <functional>
#include <string>
#include <vector>

namespace braid::detail {

/// Cuts text into words: the `pre_tokenizer` of a tokenizer.json.
class PreTokenizer {
 public:
  /// Throws a UsageError for a step that braid does not have.
  explicit PreTokenizer(const std::vector<nlohmann::json>& steps);

  /// Hands `sink` each word of `piece`, whose text must be valid UTF-8 unless the pre-tokenizer `takes_any_bytes`.
  void split(const Piece& piece, const PieceSink& sink) const { split_from(0, piece, sink); }

  /// Whether the last step is ByteLevel. The words are then left as bytes, which the model has to spell.
  bool gives_bytes() const { return gives_bytes_; }
  bool takes_any_bytes() const { return gives_bytes_ && !reads_characters_; }

  /// Whether the words are those of a word pattern (word_patterns.h), or parts of them.
  bool has_word_pattern() const { return has_word_pattern_; }
  /// Under a word pattern: the next place after `start`, or else the end, at which `text` can be split in two as if
  /// each side were a piece of its own.
  size_t next_word_boundary(std::string_view text, size_t start) const;
  /// Whether what happens between two characters depends only on their neighbours.
  bool is_local() const { return is_local_; }

 private:
  using Step = std::function<void(const Piece&, const PieceSink&)>;

  void add_step(const nlohmann::json& step, bool is_last);
  void add_split(const Pattern& pattern, const std::string& behavior, bool invert = false);
  void add_byte_level(const nlohmann::json& step, bool is_last);
  void add_metaspace(const nlohmann::json& step);
  void split_from(size_t step, const Piece& piece, const PieceSink& sink) const;

  std::vector<Step> steps_;
  bool gives_bytes_ = false;
  bool reads_characters_ = false;
  bool has_word_pattern_ = false;
  bool adds_spaces_ = false;
  bool is_local_ = true;
};

}  // namespace braid::detail
