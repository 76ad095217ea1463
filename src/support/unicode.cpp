// The decoding and encoding are ICU's. Only its inline macros are used, so a program that links braid needs no ICU.

#include "support/unicode.h"

#include <unicode/utf16.h>
#include <unicode/utf8.h>

#include <array>

namespace braid::detail {

Character first_character(std::string_view text) {
  if (text.empty()) return {};
  Character character;
  U8_NEXT(text, character.bytes, text.size(), character.code);
  return character.code < 0 ? Character() : character;
}

bool has_utf16_mark(std::string_view bytes) { return bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF"); }

void TextDecoder::decode(std::string_view block, bool is_last, std::string& text) {
  if (encoding_ == Encoding::Utf8) {
    text += block;
    return;
  }
  pending_ += block;
  if (encoding_ == Encoding::Undecided) {
    if (pending_.size() < kUtf8Mark.size() && !is_last) return;
    read_mark();
  }
  if (encoding_ != Encoding::Utf8) return convert_utf16(is_last, text);
  text += pending_;
  pending_ = std::string();
}

void TextDecoder::read_mark() {
  if (has_utf16_mark(pending_)) {
    encoding_ = pending_.front() == '\xFE' ? Encoding::Utf16BigEndian : Encoding::Utf16LittleEndian;
    pending_.erase(0, 2);
  } else {
    encoding_ = Encoding::Utf8;
    if (pending_.starts_with(kUtf8Mark)) pending_.erase(0, kUtf8Mark.size());
  }
}

void TextDecoder::convert_utf16(bool is_last, std::string& text) {
  const size_t high = encoding_ == Encoding::Utf16BigEndian ? 0 : 1;
  std::u16string units(pending_.size() / 2, u'\0');
  for (size_t i = 0; i < units.size(); ++i)
    units[i] =
        (static_cast<uint8_t>(pending_[(2 * i) + high]) << 8) | static_cast<uint8_t>(pending_[(2 * i) + 1 - high]);
  if (!is_last && !units.empty() && U16_IS_LEAD(units.back())) units.pop_back();
  pending_.erase(0, 2 * units.size());

  for (size_t at = 0; at < units.size();) {
    UChar32 code = 0;
    U16_NEXT(units, at, units.size(), code);
    std::array<uint8_t, U8_MAX_LENGTH> bytes{};
    size_t length = 0;
    U8_APPEND_UNSAFE(bytes, length, code);
    text.append(bytes.begin(), bytes.begin() + length);
  }
}

std::string decode_text(std::string_view bytes) {
  std::string text;
  TextDecoder().decode(bytes, /*is_last=*/true, text);
  return text;
}

}  // namespace braid::detail
