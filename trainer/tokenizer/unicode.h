#pragma once

// Unicode as the `tokenizers` package has it. Each `code` is a code point, or -1, which is in no class.

#include "support/unicode.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace braid::detail {

inline constexpr size_t kLongestCharacter = 4;
inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

/// Where the first byte is that does not belong to a whole UTF-8 character, if anywhere.
std::optional<size_t> first_invalid_utf8(std::string_view text);

/// Whether `byte` can only be a later byte of a UTF-8 character.
inline bool is_inside_character(char byte) { return (byte & 0xC0) == 0x80; }

/// The character that `text` ends with.
Character last_character(std::string_view text);

/// Empties `bytes` and returns them as UTF-8, with U+FFFD for each invalid sequence. The start of a character at their
/// end stays in `bytes`, unless they are the last.
std::string take_characters(std::string& bytes, bool is_last);

bool is_white_space(int32_t code);
bool is_word_character(int32_t code);
bool is_number(int32_t code);
bool is_punctuation(int32_t code);
bool is_combining_mark(int32_t code);

enum class NormalForm : uint8_t { Nfc, Nfd, Nfkc, Nfkd };

/// These take valid UTF-8. `in_lower_case` maps each character without regard to its neighbours.
std::string in_normal_form(std::string_view text, NormalForm form);
std::string in_lower_case(std::string_view text);

/// Byte-level vocabularies spell each byte as a printable character. The second is empty if `spelling` has another.
std::string spell_bytes(std::string_view bytes);
std::optional<std::string> spelled_bytes(std::string_view spelling);

/// Byte fallback spells a byte as a token such as <0x0A>. The second is empty for any other spelling.
std::string spell_fallback(char byte);
std::optional<char> fallback_byte(std::string_view spelling);

}  // namespace braid::detail
