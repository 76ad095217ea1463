#include "support/utf8.h"

#include <array>
#include <bit>

namespace braid::detail {

Character first_character(std::string_view text) {
  constexpr std::array<int32_t, 5> kLeastCode = {0, 0, 0x80, 0x800, 0x10000};
  if (text.empty()) return {};
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  int32_t code = lead & (0x7F >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return {};
    code = (code << 6) | (byte & 0x3F);
  }
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kLeastCode.at(length) || code > 0x10FFFF || is_surrogate ? Character() : Character{code, length};
}

}  // namespace braid::detail
