#include "support/unicode.h"

#include <braid/error.h>

#include <unicode/ucnv.h>
#include <unicode/ucnv_cb.h>
#include <unicode/utf8.h>

#include <array>
#include <utility>

namespace braid::detail {
namespace {

/// ICU's name for the encoding whose byte-order mark `bytes` begin with. Empty if they begin with none.
std::string_view marked_encoding(std::string_view bytes) {
  UErrorCode status = U_ZERO_ERROR;
  const std::string_view mark = bytes.substr(0, 4);
  const char* const name = ucnv_detectUnicodeSignature(mark.data(), mark.size(), nullptr, &status);
  return name == nullptr ? "" : name;
}

/// Passes half of a surrogate pair on as such, where ICU would hide it behind a replacement character.
void keep_lone_surrogate(const void* /*context*/, UConverterToUnicodeArgs* arguments, const char* /*bytes*/,
                         int32_t /*length*/, UConverterCallbackReason /*reason*/, UErrorCode* status) {
  if (*status != U_ILLEGAL_CHAR_FOUND) return;
  constexpr UChar kLoneSurrogate = 0xDC00;
  *status = U_ZERO_ERROR;
  ucnv_cbToUWriteUChars(arguments, &kLoneSurrogate, 1, 0, status);
}

}  // namespace

Character first_character(std::string_view text) {
  if (text.empty()) return {};
  Character character;
  U8_NEXT(text, character.bytes, text.size(), character.code);  // NOLINT(bugprone-inc-dec-in-conditions)
  return character.code < 0 ? Character() : character;
}

bool has_utf16_mark(std::string_view bytes) { return marked_encoding(bytes).starts_with("UTF-16"); }

/// ICU's streaming conversion from UTF-16, whose mark gives its byte order, to UTF-8.
struct TextDecoder::Conversion {
  Conversion() {
    UErrorCode status = U_ZERO_ERROR;
    from.adoptInstead(ucnv_open("UTF-16", &status));
    to.adoptInstead(ucnv_open("UTF-8", &status));
    ucnv_setToUCallBack(from.getAlias(), keep_lone_surrogate, nullptr, nullptr, nullptr, &status);
    ucnv_setSubstChars(to.getAlias(), "\xFF", 1, &status);
    if (U_FAILURE(status)) throw Error("ICU cannot convert UTF-16: {}", u_errorName(status));
  }

  /// Returns false if the last block ends within a character.
  bool run(std::string_view block, bool is_last, std::string& text) {
    const char* source = block.empty() ? "" : block.data();
    const char* const end = source + block.size();
    std::array<char, 1 << 14> output;
    UErrorCode status = U_BUFFER_OVERFLOW_ERROR;
    while (status == U_BUFFER_OVERFLOW_ERROR) {
      char* target = output.data();
      status = U_ZERO_ERROR;
      ucnv_convertEx(to.getAlias(), from.getAlias(), &target, output.data() + output.size(), &source, end, pivot.data(),
                     &pivot_source, &pivot_target, pivot.data() + pivot.size(), /*reset=*/0, is_last ? 1 : 0, &status);
      text.append(output.data(), target);
    }
    return U_SUCCESS(status);
  }

  icu::LocalUConverterPointer from;
  icu::LocalUConverterPointer to;
  std::array<UChar, 1 << 12> pivot{};
  UChar* pivot_source = pivot.data();
  UChar* pivot_target = pivot.data();
};

void TextDecoder::decode(std::string_view block, bool is_last, std::string& text) {
  std::string first;
  if (start_) {
    constexpr size_t kLongestMark = 4;
    if (start_->append(block).size() < kLongestMark && !is_last) return;
    block = first = *std::exchange(start_, std::nullopt);
    if (has_utf16_mark(block)) conversion_ = std::make_shared<Conversion>();
    if (marked_encoding(block) == "UTF-8") block.remove_prefix(kUtf8Mark.size());
  }
  if (!conversion_) text += block;
  if (conversion_) cut_short_ = !conversion_->run(block, is_last, text);
}

std::string decode_text(std::string_view bytes) {
  std::string text;
  TextDecoder decoder;
  decoder.decode(bytes, /*is_last=*/true, text);
  return decoder.is_cut_short() ? text + '\xFF' : text;
}

}  // namespace braid::detail
