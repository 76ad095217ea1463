#pragma once

// Python's operations on strings. Positions are in bytes.

#include "jinja/value.h"

namespace braid::jinja {

bool is_utf8(std::string_view bytes);
void append_code_point(std::string& text, int32_t code);

/// Whether `str.isspace` holds for one character.
bool is_space(std::string_view character);
/// Where the white space that begins at `at` ends, and where the white space that ends at `at` begins.
size_t skip_space(std::string_view text, size_t at);
size_t skip_space_backwards(std::string_view text, size_t at);

/// `std::string_view::find` in linear time.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last_text(std::string_view text, std::string_view part);

enum class Ends : uint8_t { Left, Right, Both };
/// `characters` is a string, or None for white space.
Text strip(const Text& text, const Value& characters, Ends ends = Ends::Both);

/// `separator` is a string, or None for runs of white space. A negative `most` or `count` is no limit.
Values split(const Text& text, const Value& separator, int64_t most);
Values split_from_right(const Text& text, const Value& separator, int64_t most);
Values split_lines(const Text& text, bool keep_ends);
Text replace(const Text& text, std::string_view old, const Text& replacement, int64_t count);
/// Each item must be a string.
Text join(const Values& items, const Text& separator);

Text upper(const Text& text);
Text lower(const Text& text);
Text capitalize(const Text& text);
/// Each character that `starts_word` after the one before it, or after -1, goes to upper case, and the others to lower.
Text title(const Text& text, bool (*starts_word)(int32_t previous));

/// What the `escape` filter gives.
Text escape_html(const Text& text);

}  // namespace braid::jinja
