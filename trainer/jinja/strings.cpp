#include "jinja/strings.h"

#include <braid/error.h>

#include "support/unicode.h"

#include <unicode/locid.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <cstring>

namespace braid::jinja {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

std::string_view character_at(std::string_view text, size_t at) {
  return text.substr(at, next_character(text, at) - at);
}

std::string in_case(std::string_view text, bool is_upper) {
  icu::UnicodeString wide = icu::UnicodeString::fromUTF8(text);
  std::string result;
  return (is_upper ? wide.toUpper(icu::Locale::getRoot()) : wide.toLower(icu::Locale::getRoot())).toUTF8String(result);
}

std::string_view separator_of(const Value& separator) {
  if (separator.text().size() == 0) throw UsageError("the separator is empty");
  return separator.text().view();
}

}  // namespace

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t length = (bytes.front() & 0x80) == 0 ? 1 : detail::first_character(bytes).bytes;
    if (length == 0) return false;
    bytes.remove_prefix(length);
  }
  return true;
}

void append_code_point(std::string& text, int32_t code) { icu::UnicodeString(code).toUTF8String(text); }

bool is_space(std::string_view character) {
  const int32_t code = detail::first_character(character).code;
  return (code >= 0x1C && code <= 0x1F) || (code >= 0 && u_isUWhiteSpace(code) != 0);
}

size_t skip_space(std::string_view text, size_t at) {
  for (; at < text.size() && is_space(text.substr(at)); at = next_character(text, at)) spend();
  return at;
}

size_t skip_space_backwards(std::string_view text, size_t at) {
  for (; at > 0 && is_space(text.substr(previous_character(text, at))); at = previous_character(text, at)) spend();
  return at;
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return kAbsent;
  if (part.empty()) return from;
  const auto* found =
      static_cast<const char*>(memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  spend_on_bytes((found != nullptr ? found - text.data() + part.size() : text.size()) - from);
  return found != nullptr ? found - text.data() : kAbsent;
}

size_t find_last_text(std::string_view text, std::string_view part) {
  if (part.size() > text.size()) return kAbsent;
  for (size_t at = text.size() - part.size() + 1; at-- > 0;) {
    spend_on_bytes(part.size());
    if (text.substr(at).starts_with(part)) return at;
  }
  return kAbsent;
}

Text strip(const Text& text, const Value& characters, Ends ends) {
  const std::string_view view = text.view();
  const auto is_stripped = [&](size_t at) {
    spend();
    const std::string_view character = character_at(view, at);
    return characters.is_none() ? is_space(character) : find_text(characters.text().view(), character) != kAbsent;
  };
  size_t begin = 0;
  size_t end = view.size();
  while (ends != Ends::Right && begin < end && is_stripped(begin)) begin = next_character(view, begin);
  while (ends != Ends::Left && begin < end && is_stripped(previous_character(view, end)))
    end = previous_character(view, end);
  return text.slice(begin, end);
}

Values split(const Text& text, const Value& separator, int64_t most) {
  const std::string_view view = text.view();
  Values parts;
  if (separator.is_none()) {
    for (size_t at = skip_space(view, 0); at < view.size();) {
      size_t end = std::ssize(parts) == most ? view.size() : at;
      for (; end < view.size() && !is_space(view.substr(end)); end = next_character(view, end)) spend();
      parts.emplace_back(text.slice(at, end));
      at = skip_space(view, end);
    }
    return parts;
  }
  const std::string_view between = separator_of(separator);
  size_t at = 0;
  for (size_t end = 0; std::ssize(parts) != most && (end = find_text(view, between, at)) != kAbsent;) {
    parts.emplace_back(text.slice(at, end));
    at = end + between.size();
  }
  parts.emplace_back(text.slice(at, view.size()));
  return parts;
}

Values split_from_right(const Text& text, const Value& separator, int64_t most) {
  const std::string_view view = text.view();
  Values parts;
  if (separator.is_none()) {
    for (size_t end = skip_space_backwards(view, view.size()); end > 0;) {
      size_t at = std::ssize(parts) == most ? 0 : end;
      for (; at > 0 && !is_space(view.substr(previous_character(view, at))); at = previous_character(view, at)) spend();
      parts.emplace_back(text.slice(at, end));
      end = skip_space_backwards(view, at);
    }
  } else {
    const std::string_view between = separator_of(separator);
    size_t end = view.size();
    for (size_t at = 0; std::ssize(parts) != most && (at = find_last_text(view.substr(0, end), between)) != kAbsent;) {
      parts.emplace_back(text.slice(at + between.size(), end));
      end = at;
    }
    parts.emplace_back(text.slice(0, end));
  }
  std::ranges::reverse(parts);
  return parts;
}

Values split_lines(const Text& text, bool keep_ends) {
  constexpr std::array kBreaks = {0x0A, 0x0B, 0x0C, 0x0D, 0x1C, 0x1D, 0x1E, 0x85, 0x2028, 0x2029};
  const std::string_view view = text.view();
  spend(view.size());
  Values lines;
  size_t begin = 0;
  for (size_t at = 0, next = 0; at < view.size(); at = next) {
    next = view.substr(at).starts_with("\r\n") ? at + 2 : next_character(view, at);
    if (std::ranges::count(kBreaks, detail::first_character(view.substr(at)).code) == 0) continue;
    lines.emplace_back(text.slice(begin, keep_ends ? next : at));
    begin = next;
  }
  if (begin < view.size()) lines.emplace_back(text.slice(begin, view.size()));
  return lines;
}

Text replace(const Text& text, std::string_view old, const Text& replacement, int64_t count) {
  Text result;
  size_t copied = 0;
  size_t from = 0;
  for (int64_t done = 0; done != count; ++done) {
    const size_t at = find_text(text.view(), old, from);
    if (at == kAbsent) break;
    result.append(text, copied, at) += replacement;
    copied = at + old.size();
    from = old.empty() ? std::max(next_character(text.view(), at), at + 1) : copied;
  }
  return std::move(result.append(text, copied, text.size()));
}

Text join(const Values& items, const Text& separator) {
  Text result;
  for (const Value& item : items) {
    if (&item != items.data()) result += separator;
    result += item.text();
  }
  return result;
}

Text upper(const Text& text) {
  return text.mapped([](std::string_view part) { return in_case(part, /*is_upper=*/true); });
}

Text lower(const Text& text) {
  return text.mapped([](std::string_view part) { return in_case(part, /*is_upper=*/false); });
}

Text capitalize(const Text& text) {
  const size_t second = next_character(text.view(), 0);
  return std::move(upper(text.slice(0, second)) += lower(text.slice(second, text.size())));
}

Text title(const Text& text, bool (*starts_word)(int32_t previous)) {
  spend(2 * text.size());
  int32_t previous = -1;
  return text.mapped([&](std::string_view part) {
    std::string result;
    for (size_t at = 0; at < part.size(); at = next_character(part, at)) {
      result += in_case(character_at(part, at), starts_word(previous));
      previous = detail::first_character(part.substr(at)).code;
    }
    return result;
  });
}

Text escape_html(const Text& text) {
  if (text.is_markup) return text;
  Text result = text.mapped([](std::string_view part) {
    constexpr std::string_view kSpecial = "&<>'\"";
    constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    std::string escaped;
    for (const char byte : part) {
      const size_t which = kSpecial.find(byte);
      which == kAbsent ? escaped += byte : escaped += kEntities.at(which);
    }
    return escaped;
  });
  result.is_markup = true;
  return result;
}

}  // namespace braid::jinja
