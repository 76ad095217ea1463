#pragma once

#include "support/unicode.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace braid::detail {

/// Where the first byte is that does not belong to a whole UTF-8 character, if anywhere.
std::optional<size_t> first_invalid_utf8(std::string_view text);

/// The character that `text` ends with.
Character last_character(std::string_view text);

bool is_white_space(int32_t code);
bool is_word_character(int32_t code);

/// Unicode's normal form C of valid UTF-8.
std::string composed(std::string_view text);

/// Byte-level vocabularies spell each byte as a printable character. The second is empty if `spelling` has another.
std::string spell_bytes(std::string_view bytes);
std::optional<std::string> spelled_bytes(std::string_view spelling);

}  // namespace braid::detail
