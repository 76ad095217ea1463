#include "jinja/text.h"

#include <algorithm>

namespace braid::jinja {
namespace {

bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

}  // namespace

Text& Text::operator+=(std::string_view bytes) {
  spend_on_bytes(bytes.size());
  bytes_ += bytes;
  length_ = kUncounted;
  return *this;
}

Text& Text::append(const Text& other, size_t begin, size_t end) {
  const size_t base = size();
  *this += other.view().substr(begin, end - begin);
  auto span = std::ranges::lower_bound(other.spans_, begin, {}, &Span::end);
  for (; span != other.spans_.end() && span->begin <= end; ++span) {
    spend();
    const Span part{base + std::max(span->begin, begin) - begin, base + std::min(span->end, end) - begin, span->tag};
    const bool only_touches = part.begin == part.end && span->begin != span->end && begin != end;
    if (only_touches) continue;
    if (!spans_.empty() && spans_.back().tag == part.tag && spans_.back().end == part.begin) {
      spans_.back().end = part.end;
    } else {
      spans_.push_back(part);
    }
  }
  return *this;
}

size_t Text::length() const {
  if (length_ != kUncounted) return length_;
  spend_on_bytes(size());
  return length_ = size() - std::ranges::count_if(bytes_, continues_character);
}

size_t Text::offset_of(size_t index) const {
  if (index >= length()) return size();
  if (length() == size()) return index;
  const size_t from_end = length() - index;
  spend(std::min(index, from_end) / 4);
  size_t at = index <= from_end ? 0 : size();
  for (size_t left = std::min(index, from_end); left > 0; --left)
    at = index <= from_end ? next_character(view(), at) : previous_character(view(), at);
  return at;
}

size_t next_character(std::string_view text, size_t at) {
  if (at < text.size()) ++at;
  while (at < text.size() && continues_character(text[at])) ++at;
  return at;
}

size_t previous_character(std::string_view text, size_t at) {
  if (at > 0) --at;
  while (at > 0 && continues_character(text[at])) --at;
  return at;
}

}  // namespace braid::jinja
