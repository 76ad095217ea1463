#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace braid::detail {

struct Character {
  int32_t code = -1;  ///< The Unicode code point, or -1 if there is no character.
  size_t bytes = 0;   ///< The length of the character in UTF-8, or 0 if there is no character.
};

/// The character that `text` begins with. There is none if `text` is empty or does not begin with valid UTF-8.
Character first_character(std::string_view text);

}  // namespace braid::detail
