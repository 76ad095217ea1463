// Finds where a long text can be cut into parts that give the tokens of the whole.

#include "tokenizer/encoder.h"
#include "tokenizer/unicode.h"
#include "tokenizer/word_patterns.h"

#include <algorithm>

namespace braid::detail {
namespace {

constexpr size_t kMostTries = 256;

/// The tokens of `text`. The bytes that they lack are not counted as dropped.
std::vector<int32_t> trial_tokens(Encoder& encoder, std::string_view text, bool continues) {
  std::vector<int32_t> tokens;
  const int64_t dropped = encoder.model.dropped_bytes;
  encoder.encode(text, continues, tokens);
  encoder.model.dropped_bytes = dropped;
  return tokens;
}

bool is_known_word_start(std::string_view text, size_t at) {
  return is_space_before_word(text, at) || is_end_of_ascii_word(text, at) || is_start_of_line(text, at);
}

/// Whether `at` is worth testing with `holds_locally`.
bool is_local_candidate(const Encoder& encoder, std::string_view text, size_t at) {
  if (encoder.pre_tokenizer.has_word_pattern()) return is_known_word_start(text, at);
  return encoder.takes_any_bytes() ||
         (!is_inside_character(text[at]) && !is_combining_mark(first_character(text.substr(at)).code));
}

// Tests a cut on the `window` of text around it. Three things can act from beyond the window: an added token, the word
// pattern, and a chain of merges. Each is ruled out first, and the comparison then covers all that acts at short range.
bool holds_locally(Encoder& encoder, std::string_view window, size_t cut) {
  const auto normalized = [&](std::string_view text) {
    return std::string(encoder.normalizer.apply({.text = text, .continues = true}).view().text);
  };
  const std::string normal = normalized(window);
  const size_t normal_cut = normalized(window.substr(0, cut)).size();
  if (normal_cut >= normal.size() || encoder.raw_tokens.near(window, cut) ||
      encoder.normalized_tokens.near(normal, normal_cut)) {
    return false;
  }
  std::vector<int32_t> parts = trial_tokens(encoder, window.substr(0, cut), /*continues=*/true);
  const std::vector<int32_t> right = trial_tokens(encoder, window.substr(cut), /*continues=*/true);
  const bool is_apart = encoder.pre_tokenizer.has_word_pattern()
                            ? is_known_word_start(normal, normal_cut)
                            : !parts.empty() && !right.empty() && !encoder.model.may_join(parts.back(), right.front());
  parts.insert(parts.end(), right.begin(), right.end());
  return is_apart && parts == trial_tokens(encoder, window, /*continues=*/true);
}

/// The last cut that `holds_locally`, or 0 if no more places are candidates. Nothing if too many candidates fail.
std::optional<size_t> last_local_cut(Encoder& encoder, std::string_view text) {
  const size_t reach = 256 + std::max(encoder.raw_tokens.longest(), encoder.normalized_tokens.longest());
  const auto start_of_character = [text](size_t at) {
    for (size_t back = 1; back < kLongestCharacter && is_inside_character(text[at]); ++back) --at;
    return at;
  };
  size_t tries = 0;
  for (size_t cut = text.size() - std::min(text.size(), reach + 1); cut > reach + kLongestCharacter; --cut) {
    if (!is_local_candidate(encoder, text, cut)) continue;
    const size_t start = start_of_character(cut - reach);
    const std::string_view window = text.substr(start, start_of_character(cut + reach) - start);
    if (encoder.first_invalid(window)) return text.size();  // No continuation can make it UTF-8.
    if (holds_locally(encoder, window, cut - start)) return cut;
    if (++tries == kMostTries) return std::nullopt;
  }
  return 0;
}

// Tries the places that lie just over kLookAhead bytes before the end. A cut holds if the two parts, encoded apart,
// give the tokens of the whole. The right part is the short one, so it is compared first.
size_t last_tested_cut(Encoder& encoder, std::string_view text, bool continues) {
  constexpr size_t kLookAhead = 64 << 10;
  if (text.size() < 2 * kLookAhead) return 0;
  if (const auto invalid = encoder.first_invalid(text)) {
    if (*invalid + kLongestCharacter <= text.size()) return text.size();  // No continuation can make it UTF-8.
    text = text.substr(0, *invalid);
  }
  const std::vector<int32_t> whole = trial_tokens(encoder, text, continues);
  for (size_t cut = text.size() - kLookAhead, tries = 0; tries < kMostTries; --cut, ++tries) {
    if (is_inside_character(text[cut])) continue;
    const std::vector<int32_t> right = trial_tokens(encoder, text.substr(cut), /*continues=*/true);
    if (right.size() > whole.size() || !std::ranges::equal(right, std::span(whole).last(right.size()))) continue;
    const std::vector<int32_t> left = trial_tokens(encoder, text.substr(0, cut), continues);
    if (std::ranges::equal(left, std::span(whole).first(whole.size() - right.size()))) return cut;
    tries += kMostTries / 8;  // The left part costs as much as many right parts.
  }
  return 0;
}

}  // namespace

size_t last_safe_cut(Encoder& encoder, std::string_view text, bool continues) {
  const PreTokenizer& words = encoder.pre_tokenizer;
  const bool is_local =
      encoder.normalizer.is_local() && (words.has_word_pattern() || (words.is_local() && encoder.model.is_local()));
  const std::optional<size_t> cut = is_local ? last_local_cut(encoder, text) : std::nullopt;
  return cut ? *cut : last_tested_cut(encoder, text, continues);
}

}  // namespace braid::detail
