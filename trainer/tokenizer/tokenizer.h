#pragma once

#include "tokenizer/files.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

namespace detail {
class Decoder;
struct Encoder;
}  // namespace detail

/// Which part of a document a text is. A tokenizer may put a space before the first, and puts none before the others.
enum class TextPart : uint8_t {
  First,  ///< The whole document, or its start.
  Later,  ///< Text that follows a `Tokenizer::last_safe_cut`.
};

/// A BPE tokenizer, with the tokens that the `tokenizers` package gives. One thread at a time may use it, its copies
/// and its streams.
class Tokenizer {
 public:
  /// Throws a UsageError that names `origin`, and any component that braid does not have.
  explicit Tokenizer(const TokenizerFiles& files, const std::filesystem::path& origin = kTokenizerFile);

  /// A tokenizer that shares the vocabulary and merges, and has caches and `dropped_bytes` of its own. Any thread may
  /// call this at any time.
  Tokenizer for_another_thread() const;

  /// One more than the largest token.
  int64_t size() const;

  /// Appends the tokens of `text`, without `prefix` and `suffix`. Throws a UsageError if `first_invalid` finds a byte,
  /// or if a pattern takes too long.
  void encode(std::string_view text, std::vector<int32_t>& tokens, TextPart part = TextPart::First) const;
  /// Where `text` stops being UTF-8, if it does and this tokenizer needs characters.
  std::optional<size_t> first_invalid(std::string_view text) const;
  /// A place near the end of `text`, or else 0, at which it can be encoded in two parts with the same result, however
  /// it continues. A tokenizer with a pattern that braid does not know is taken to look at most 64 KiB ahead.
  size_t last_safe_cut(std::string_view text, TextPart part = TextPart::First) const;
  /// How many bytes `encode` has left out so far because the vocabulary lacks them, as the `tokenizers` package does.
  int64_t dropped_bytes() const;

  /// A token as tokenizer.json writes it, such as "▁the" or "<0x0A>". Empty for one that the tokenizer lacks.
  std::string_view spelling(int64_t token) const;
  /// The bytes of normalised text that a token stands for, such as " the" or "\n". A `DecodeStream` gives the text of
  /// a sequence.
  std::string_view bytes_of(int64_t token) const;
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
  friend class DecodeStream;
  struct Parts;

  Tokenizer(std::shared_ptr<const Parts> parts, std::shared_ptr<detail::Encoder> encoder);

  std::shared_ptr<const Parts> parts_;
  std::shared_ptr<detail::Encoder> encoder_;
};

/// Decodes one sequence of tokens as they come. Its results, joined, are what `decode` of the `tokenizers` package
/// gives with skip_special_tokens=False. Each is valid UTF-8. A tokenizer without a decoder gives its tokens' bytes.
class DecodeStream {
 public:
  explicit DecodeStream(Tokenizer tokenizer);
  DecodeStream(DecodeStream&&) noexcept;
  DecodeStream& operator=(DecodeStream&&) noexcept;
  ~DecodeStream();

  /// The further text that no later token can change. A token that the tokenizer lacks is skipped.
  std::string add(int64_t token);
  /// The text that `add` has held back. No token may follow.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::unique_ptr<detail::Decoder> decoder_;
};

}  // namespace braid
