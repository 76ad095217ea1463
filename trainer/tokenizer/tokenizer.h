#pragma once

#include "tokenizer/files.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// Byte-level BPE, with the tokens that the `tokenizers` package gives. One thread at a time may use it and its copies.
class Tokenizer {
 public:
  /// Throws a UsageError that names `origin`, and any component that braid does not have.
  explicit Tokenizer(const TokenizerFiles& files, const std::filesystem::path& origin = kTokenizerFile);

  /// One more than the largest token.
  int64_t size() const;

  /// Appends the tokens of `text`, without `prefix` and `suffix`. Throws a UsageError if `first_invalid` finds a byte.
  void encode(std::string_view text, std::vector<int32_t>& tokens) const;
  /// Where `text` stops being UTF-8, if it does and this tokenizer needs characters.
  std::optional<size_t> first_invalid(std::string_view text) const;
  /// A place near the end of `text`, or else 0, at which it can be encoded in two parts with the same result, however
  /// it continues. A tokenizer with a pattern that braid does not know is taken to look at most 64 KiB ahead.
  size_t last_safe_cut(std::string_view text) const;
  /// How many bytes `encode` has left out so far because the vocabulary lacks them, as the `tokenizers` package does.
  int64_t dropped_bytes() const;

  /// The bytes that a token stands for. None for one that the tokenizer lacks.
  std::string_view decode(int64_t token) const;
  /// Whether it is one of the `added_tokens`.
  bool is_added(int64_t token) const;

  /// What the post-processor puts around a document, such as Llama 3's <|begin_of_text|>.
  const std::vector<int32_t>& prefix() const;
  const std::vector<int32_t>& suffix() const;
  /// The `bos_token` of the files beside tokenizer.json, whether or not it is in `prefix`.
  std::optional<int32_t> begin_of_text() const;
  /// The token that ends a document: the `eos_token` of the files beside tokenizer.json, or one with a usual name.
  std::optional<int32_t> end_of_text() const;

 private:
  struct Parts;
  size_t last_tested_cut(std::string_view text) const;

  std::shared_ptr<Parts> parts_;
};

}  // namespace braid
