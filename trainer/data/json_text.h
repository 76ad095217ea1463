#pragma once

// The text of a JSON record that the parser has refused.

#include <string>
#include <string_view>

namespace braid::data {

/// The position after the string whose opening quote is at `at`, or npos if the string does not end in `text`.
size_t after_json_string(std::string_view text, size_t at);

/// `json` with null for each NaN, which is how pandas writes a missing value, and with `stand_in` for each Infinity
/// and each number that 64 bits cannot hold.
std::string without_odd_numbers(std::string_view json, std::string_view stand_in);

/// Why `json` is no JSON object, and what to do about it.
std::string explain_refusal(std::string_view json);

}  // namespace braid::data
