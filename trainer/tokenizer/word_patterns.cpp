#include "tokenizer/word_patterns.h"

#include "tokenizer/unicode.h"

#include <algorithm>
#include <array>

namespace braid::detail {
namespace {

// In each of these, a space is the first character of a match or lies in a match of white space alone. After a
// letter or digit, the only other ASCII character that a match can take is an apostrophe. Only white space looks ahead,
// and nothing looks behind.
constexpr std::array kWordPatterns = {
    kGpt2Pattern, kQwen2Pattern,
    // Llama 3, SmolLM3, OLMo 2 and Phi-4.
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)",
    // Mistral's Tekken.
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    // o200k, of Phi-4-mini.
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
    // DeepSeek-V3, whose file has the line ends themselves in place of their escapes.
    R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|)"
    R"( ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"};

// DeepSeek-V3's numbers, and its Chinese and Japanese.
constexpr std::array kRunPatterns = {R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+"};

bool is_ascii_letter_or_digit(char byte) {
  return ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || (byte >= '0' && byte <= '9');
}

bool ends_with_other_than_white_space(std::string_view text) {
  if (text.empty()) return false;
  return (text.back() > ' ' && text.back() <= '~') || !is_white_space(last_character(text).code);
}

}  // namespace

bool is_word_pattern(std::string_view regex) {
  std::string escaped;
  for (const char byte : regex) escaped += byte == '\r' ? R"(\r)" : byte == '\n' ? R"(\n)" : std::string(1, byte);
  return std::ranges::count(kWordPatterns, escaped) > 0;
}

bool is_run_pattern(std::string_view regex) { return std::ranges::count(kRunPatterns, regex) > 0; }

bool is_space_before_word(std::string_view text, size_t at) {
  return text[at] == ' ' && ends_with_other_than_white_space(text.substr(0, at));
}

bool is_end_of_ascii_word(std::string_view text, size_t at) {
  const char next = text[at];
  return !is_ascii_letter_or_digit(next) && ((next >= ' ' && next <= '~' && next != '\'') || next == '\n') && at > 0 &&
         is_ascii_letter_or_digit(text[at - 1]);
}

bool is_start_of_line(std::string_view text, size_t at) {
  return at > 0 && text[at - 1] == '\n' && ends_with_other_than_white_space(text.substr(0, at - 1)) &&
         is_word_character(first_character(text.substr(at)).code);
}

}  // namespace braid::detail
