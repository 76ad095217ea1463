#include "tokenizer/unicode.h"

#include <braid/error.h>

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

namespace braid::detail {
namespace {

// Printable bytes stand for themselves, and the others take the code points from 256 on.
constexpr std::array<int32_t, 256> kByteCharacters = [] {
  std::array<int32_t, 256> codes{};
  for (int32_t byte = 0, next = 256; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    codes[byte] = printable ? byte : next++;
  }
  return codes;
}();

void append_character(std::string& text, int32_t code) {
  std::array<uint8_t, kLongestCharacter> bytes{};
  size_t length = 0;
  U8_APPEND_UNSAFE(bytes, length, code);
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

bool has_category(int32_t code, uint32_t categories) { return (U_GET_GC_MASK(code) & categories) != 0; }

// The tables of `tokenizers` are those of Unicode 8 for punctuation, 9 for normal forms, and 16 for the rest. To each
// table, a character that came later is unassigned.
bool is_in_unicode_16(int32_t code) {
  if (code < 0x80) return true;
  UVersionInfo age{};
  u_charAge(code, age);
  return age[0] <= 16;
}

/// The characters of a set in ICU's syntax.
std::unique_ptr<const icu::UnicodeSet> character_set(const char16_t* pattern) {
  UErrorCode status = U_ZERO_ERROR;
  auto set = std::make_unique<icu::UnicodeSet>(icu::UnicodeString(pattern), status);
  if (U_FAILURE(status)) throw Error("ICU cannot make a set of characters: {}", u_errorName(status));
  set->freeze();
  return set;
}

}  // namespace

Character last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && text.size() - start < kLongestCharacter && is_inside_character(text[start])) --start;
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

std::string take_characters(std::string& bytes, bool is_last) {
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  int64_t length = std::ssize(bytes);
  if (!is_last) U8_TRUNCATE_IF_INCOMPLETE(data, 0, length);
  std::string text;
  for (int64_t at = 0; at < length;) {
    int32_t code = 0;
    U8_NEXT_OR_FFFD(data, at, length, code);  // NOLINT(bugprone-inc-dec-in-conditions): within ICU's macro.
    append_character(text, code);
  }
  bytes.erase(0, length);
  return text;
}

bool is_white_space(int32_t code) { return u_isUWhiteSpace(code) != 0; }
bool is_number(int32_t code) { return has_category(code, U_GC_N_MASK) && is_in_unicode_16(code); }
bool is_combining_mark(int32_t code) { return has_category(code, U_GC_M_MASK); }

bool is_word_character(int32_t code) {
  return is_in_unicode_16(code) &&
         (u_isUAlphabetic(code) != 0 || has_category(code, U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK) ||
          u_hasBinaryProperty(code, UCHAR_JOIN_CONTROL) != 0);
}

bool is_punctuation(int32_t code) {
  // U+166D and U+111C9 were punctuation in Unicode 8.
  static const auto kPunctuation = character_set(uR"([[[:P:]&[:age=8.0:]] [[:S:]&[:ASCII:]] \u166D \U000111C9])");
  return kPunctuation->contains(code) != 0;
}

namespace {

/// ICU orders combining marks by insertion, which takes quadratic time. This orders the long runs of them beforehand.
std::string with_marks_in_order(std::string_view text, const icu::UnicodeSet& known) {
  constexpr size_t kLongRun = 64;
  std::string result(text);
  std::vector<std::pair<uint8_t, std::string_view>> run;  // Each mark, with its combining class.
  for (size_t at = 0; at <= text.size();) {
    const bool is_ascii = at == text.size() || (text[at] & 0x80) == 0;
    const Character character = is_ascii ? Character() : first_character(text.substr(at));
    const size_t bytes = std::max<size_t>(character.bytes, 1);
    const uint8_t order = character.bytes > 0 ? u_getCombiningClass(character.code) : 0;
    if (order > 0 && known.contains(character.code) != 0) {
      run.emplace_back(order, text.substr(at, bytes));
    } else {
      if (run.size() > kLongRun) {
        auto place = result.begin() + (run.front().second.data() - text.data());
        std::ranges::stable_sort(run, {}, &decltype(run)::value_type::first);
        for (const auto& mark : run) place = std::ranges::copy(mark.second, place).out;
      }
      run.clear();
    }
    at += bytes;
  }
  return result;
}

}  // namespace

std::string in_normal_form(std::string_view text, NormalForm form) {
  static const auto kNormalized = character_set(u"[:age=9.0:]");
  if (text.size() > INT32_MAX) throw UsageError("it cannot normalise a text of over 2 GiB at once");
  const bool is_canonical = form == NormalForm::Nfc || form == NormalForm::Nfd;
  const bool composes = form == NormalForm::Nfc || form == NormalForm::Nfkc;
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* normalizer = icu::Normalizer2::getInstance(
      nullptr, is_canonical ? "nfc" : "nfkc", composes ? UNORM2_COMPOSE : UNORM2_DECOMPOSE, status);
  std::string result;
  icu::StringByteSink<std::string> sink(&result);
  if (U_SUCCESS(status)) {
    const std::string ordered = with_marks_in_order(text, *kNormalized);
    icu::FilteredNormalizer2(*normalizer, *kNormalized)
        .normalizeUTF8(0, {ordered.data(), static_cast<int32_t>(ordered.size())}, sink, nullptr, status);
  }
  if (U_FAILURE(status)) throw Error("ICU cannot normalise text: {}", u_errorName(status));
  return result;
}

std::string in_lower_case(std::string_view text) {
  constexpr int32_t kCapitalDottedI = 0x130;  // The one character whose lower case is two.
  constexpr int32_t kDotAbove = 0x307;
  std::string result;
  while (!text.empty()) {
    const Character character = first_character(text);
    append_character(result, is_in_unicode_16(character.code) ? u_tolower(character.code) : character.code);
    if (character.code == kCapitalDottedI) append_character(result, kDotAbove);
    text.remove_prefix(character.bytes);
  }
  return result;
}

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_character(spelling, kByteCharacters[static_cast<uint8_t>(byte)]);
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

std::string spell_fallback(char byte) { return fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte)); }

std::optional<char> fallback_byte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace braid::detail
