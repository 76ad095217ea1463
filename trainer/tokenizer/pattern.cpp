#include "tokenizer/pattern.h"

#include <braid/error.h>

#include "tokenizer/unicode.h"

#define ONIG_ESCAPE_UCHAR_COLLISION  // ICU has a UChar of its own.
#include <oniguruma.h>

#include <array>
#include <ctime>
#include <memory>

namespace braid::detail {
namespace {

// An expression may take this long for a text. The usual ones read about a hundred times faster.
constexpr size_t kFreeSeconds = 2;
constexpr size_t kBytesPerSecond = 100'000;
// One attempt to match may backtrack as often as in `tokenizers`, and a few more times for each byte.
constexpr size_t kFreeRetries = 10'000'000;
constexpr size_t kRetriesPerByte = 8;

const OnigUChar* onig_bytes(std::string_view text) { return reinterpret_cast<const OnigUChar*>(text.data()); }

std::string onig_reason(int code, OnigErrorInfo details = {}) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  onig_error_code_to_str(message.data(), code, &details);
  return reinterpret_cast<const char*>(message.data());
}

OnigEncoding onig_utf8() {
  static OnigEncoding encoding = ONIG_ENCODING_UTF8;
  [[maybe_unused]] static const int kInitialized = onig_initialize(&encoding, 1);
  return encoding;
}

}  // namespace

// Oniguruma's own search cannot be interrupted, and may take time that grows with the square of the text's length. So
// this class attempts a match at one position after another, and watches the clock in between.
class Pattern::Regex {
 public:
  explicit Regex(const std::string& source) : source_(source) {
    for (size_t at = source.find('\\'); at < source.size(); at = source.find('\\', at + 2)) {
      if (source[at + 1] == 'G' || source[at + 1] == 'K')
        throw UsageError("its pattern {} has \\{}, which braid does not have", source, source[at + 1]);
    }
    OnigRegex compiled = nullptr;
    OnigErrorInfo details{};
    const int status = onig_new(&compiled, onig_bytes(source), onig_bytes(source) + source.size(), ONIG_OPTION_NONE,
                                onig_utf8(), ONIG_SYNTAX_ONIGURUMA, &details);
    if (status != ONIG_NORMAL)
      throw UsageError("its pattern {} cannot be compiled: {}", source, onig_reason(status, details));
    compiled_.reset(compiled);
  }

  void find_all(std::string_view text, const Found& found) const {
    // Counting the clock's ticks charges a process that was suspended only one second for it.
    size_t seconds_left = kFreeSeconds + (text.size() / kBytesPerSecond);
    std::time_t second = std::time(nullptr);
    bool follows_match = false;
    for (size_t at = 0; at <= text.size();) {
      if (const std::time_t now = std::time(nullptr); std::exchange(second, now) != now && seconds_left-- == 0)
        give_up(text.substr(at));
      const std::optional<size_t> length = match_at(text, at);
      if (length && (*length > 0 || !follows_match)) found(at, at + *length);
      follows_match = length > 0;
      at += follows_match ? *length : std::max<size_t>(first_character(text.substr(at)).bytes, 1);
    }
  }

 private:
  std::optional<size_t> match_at(std::string_view text, size_t at) const {
    // Threads share a compiled expression, which matching only reads.
    thread_local const std::unique_ptr<OnigMatchParam, void (*)(OnigMatchParam*)> kLimits{onig_new_match_param(),
                                                                                          onig_free_match_param};
    onig_set_retry_limit_in_match_of_match_param(kLimits.get(), kFreeRetries + (kRetriesPerByte * text.size()));
    const OnigUChar* start = onig_bytes(text);
    const int length = onig_match_with_param(compiled_.get(), start, start + text.size(), start + at, nullptr,
                                             ONIG_OPTION_NONE, kLimits.get());
    if (length == ONIG_MISMATCH) return std::nullopt;
    if (length == ONIGERR_RETRY_LIMIT_IN_MATCH_OVER) give_up(text.substr(at));
    if (length < 0) throw Error("the tokenizer's pattern {} failed: {}", source_, onig_reason(length));
    return length;
  }

  [[noreturn]] void give_up(std::string_view rest) const {
    std::string start(rest.substr(0, 40));
    throw UsageError("its pattern {} takes too long on the text that begins {}", source_,
                     nlohmann::json(take_characters(start, /*is_last=*/false)).dump());
  }

  std::string source_;
  std::unique_ptr<OnigRegexType, void (*)(OnigRegex)> compiled_{nullptr, onig_free};
};

Pattern Pattern::literal(std::string text) {
  if (text.empty()) return regex("");
  const bool is_character = first_character(text).bytes == text.size();
  return {[wanted = std::move(text)](std::string_view searched, const Found& found) {
            for (size_t at = 0; (at = searched.find(wanted, at)) != std::string_view::npos; at += wanted.size())
              found(at, at + wanted.size());
          },
          is_character};
}

Pattern Pattern::characters(bool (*is_member)(int32_t)) {
  return {[is_member](std::string_view text, const Found& found) {
            for (size_t at = 0; at < text.size();) {
              const Character character = first_character(text.substr(at));
              if (is_member(character.code)) found(at, at + character.bytes);
              at += character.bytes;
            }
          },
          true};
}

Pattern Pattern::regex(const std::string& source) {
  return {std::bind_front(&Regex::find_all, std::make_shared<Regex>(source)), false};
}

Pattern Pattern::of_step(const nlohmann::json& step) {
  const nlohmann::json& pattern = step.at("pattern");
  return pattern.contains("String") ? literal(pattern["String"]) : regex(pattern.at("Regex"));
}

void Pattern::scan(std::string_view text, const Visit& visit) const {
  if (text.empty()) return;
  size_t done = 0;
  find_all_(text, [&done, &visit](size_t start, size_t end) {
    if (start > done) visit(done, start, false);
    visit(start, end, true);
    done = end;
  });
  if (done < text.size()) visit(done, text.size(), false);
}

}  // namespace braid::detail
