#pragma once

#include "jinja/budget.h"

#include <span>
#include <string>
#include <string_view>

namespace braid::jinja {

/// The bytes [begin, end) of a text stem from the input that the caller gave this tag. An empty input has an empty
/// span.
struct Span {
  size_t begin = 0;
  size_t end = 0;
  int32_t tag = 0;
};

/// A string of UTF-8 that knows which of its bytes stem from which input. Every operation on strings keeps that, so the
/// caller can tell a message's text in the output from the template's own, whatever the message quotes.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes) : bytes_(bytes) {}
  Text(std::string_view bytes, int32_t tag) : bytes_(bytes), spans_{{0, bytes.size(), tag}} {}

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  /// In order, and without overlap.
  std::span<const Span> spans() const { return spans_; }

  Text& operator+=(std::string_view bytes);
  Text& operator+=(const Text& other) { return append(other, 0, other.size()); }
  /// Appends the bytes [begin, end) of `other`, which is another object.
  Text& append(const Text& other, size_t begin, size_t end);
  Text slice(size_t begin, size_t end) const { return std::move(Text().append(*this, begin, end)); }

  /// Applies `map`, from a string_view to a string, to each span and to what lies between them.
  template <typename Map>
  Text mapped(const Map& map) const {
    spend(size() / 2);
    Text result;
    size_t at = 0;
    for (const Span& span : spans_) {
      result += map(view().substr(at, span.begin - at));
      result += Text(map(view().substr(span.begin, span.end - span.begin)), span.tag);
      at = span.end;
    }
    return std::move(result += map(view().substr(at)));
  }

  /// The number of code points, which is Python's `len`.
  size_t length() const;
  /// The byte at which the code point `index` begins, or the size if there is none.
  size_t offset_of(size_t index) const;

  /// Whether the `safe` or `escape` filter made this text. Jinja's `+` then escapes the other operand.
  bool is_markup = false;

 private:
  static constexpr size_t kUncounted = -1;

  std::basic_string<char, std::char_traits<char>, Counted<char>> bytes_;
  Vector<Span> spans_;
  mutable size_t length_ = kUncounted;
};

/// The byte after the character that begins at `at`, and the byte at which the character before `at` begins.
size_t next_character(std::string_view text, size_t at);
size_t previous_character(std::string_view text, size_t at);

}  // namespace braid::jinja
