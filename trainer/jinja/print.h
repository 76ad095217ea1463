#pragma once

// Values as Python writes them.

#include "jinja/value.h"

namespace braid::jinja {

/// Appends `str(value)`.
void print(const Value& value, Text& out);
Text printed(const Value& value);

/// The options of `json.dumps`, with the defaults of transformers' `tojson` filter.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator{", "};
  Text key_separator{": "};
};
Text to_json(const Value& value, const JsonStyle& style = {});

/// `format % values`, with the conversions s, r, d, i and f, of which only f takes a precision.
Text percent_format(const Text& format, const Value& values);
/// `format.format(*positional, **named)`, for fields that are empty, a number or a name.
Text brace_format(const Text& format, const Values& positional, const Entries& named);

}  // namespace braid::jinja
