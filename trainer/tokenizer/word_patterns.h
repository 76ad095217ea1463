#pragma once

// The regular expressions of well-known tokenizers, of which braid knows where they end a word without running them.

#include <string_view>

namespace braid::detail {

/// The pattern of the ByteLevel pre-tokenizer: contractions, then words, numbers and symbols, each with the space
/// before it, then white space less its last character.
inline constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Llama 3's pattern, except that it takes one digit at a time.
inline constexpr const char* kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Whether `regex` is a word pattern: one that ends a word wherever one of the three tests below holds,
/// and finds the same matches on each side of that place if the other side is missing.
bool is_word_pattern(std::string_view regex);

/// Whether `regex` is known to match only runs of one class of characters, which has no white space. Cutting such runs
/// out first does not change what a word pattern promises.
bool is_run_pattern(std::string_view regex);

/// Whether there is a space at `at`, and something other than white space before it.
bool is_space_before_word(std::string_view text, size_t at);

/// Whether `at` lies between an ASCII letter or digit and a space, a line end, or ASCII punctuation other than an
/// apostrophe.
bool is_end_of_ascii_word(std::string_view text, size_t at);

/// Whether `at` lies between a line end and a word character, and no white space comes before the line end.
bool is_start_of_line(std::string_view text, size_t at);

}  // namespace braid::detail
