#include "tokenizer/unicode.h"

#include <braid/error.h>

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

namespace braid::detail {
namespace {

const utf8proc_uint8_t* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

// Printable bytes stand for themselves, and the others take the code points from 256 on.
constexpr std::array<int32_t, 256> kByteCharacters = [] {
  std::array<int32_t, 256> codes{};
  for (int32_t byte = 0, next = 256; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    codes[byte] = printable ? byte : next++;
  }
  return codes;
}();

}  // namespace

Character last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  return first_character(text.substr(start));
}

std::optional<size_t> first_invalid_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const size_t bytes = (text[at] & 0x80) == 0 ? 1 : first_character(text.substr(at)).bytes;
    if (bytes == 0) return at;
    at += bytes;
  }
  return std::nullopt;
}

bool is_white_space(int32_t code) {
  const utf8proc_category_t category = code < 0 ? UTF8PROC_CATEGORY_CN : utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(int32_t code) {
  const utf8proc_category_t category = code < 0 ? UTF8PROC_CATEGORY_CN : utf8proc_category(code);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC;
}

std::string composed(std::string_view text) {
  utf8proc_uint8_t* result = nullptr;
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  const auto length = utf8proc_map(unsigned_bytes(text), std::ssize(text), &result, options);
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  if (length < 0) throw Error("cannot normalise text: {}", utf8proc_errmsg(length));
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(length)};
}

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    std::array<utf8proc_uint8_t, 4> encoded{};
    const auto length = utf8proc_encode_char(kByteCharacters[static_cast<uint8_t>(byte)], encoded.data());
    spelling.append(encoded.begin(), encoded.begin() + length);
  }
  return spelling;
}

std::optional<std::string> spelled_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const Character character = first_character(spelling);
    const auto byte = std::ranges::find(kByteCharacters, character.code) - kByteCharacters.begin();
    if (byte == std::ssize(kByteCharacters)) return std::nullopt;
    bytes += static_cast<char>(byte);
    spelling.remove_prefix(character.bytes);
  }
  return bytes;
}

}  // namespace braid::detail
