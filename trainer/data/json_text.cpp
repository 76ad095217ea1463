#include "data/json_text.h"

#include "tokenizer/unicode.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

namespace braid::data {
namespace {

template <typename Number>
std::errc parsing_as(std::string_view word) {
  Number number{};
  const char* const begin = std::to_address(word.begin());
  const auto [end, error] = std::from_chars(begin, begin + word.size(), number);
  return end == begin + word.size() ? error : std::errc::invalid_argument;
}

bool is_beyond_64_bits(std::string_view word) {
  if (word == "Infinity" || word == "-Infinity") return true;
  const std::errc as_integer = word.starts_with('-') ? parsing_as<int64_t>(word) : parsing_as<uint64_t>(word);
  return as_integer == std::errc::result_out_of_range || parsing_as<double>(word) == std::errc::result_out_of_range;
}

}  // namespace

size_t after_json_string(std::string_view text, size_t at) {
  while ((at = text.find('"', at + 1)) != std::string_view::npos) {
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at + 1;
  }
  return at;
}

std::string without_odd_numbers(std::string_view json, std::string_view stand_in) {
  std::string result;
  while (!json.empty()) {
    const size_t size = json.front() == '"' ? after_json_string(json, 0) : json.find_first_of("\"{}[],: \t\r\n");
    const std::string_view word = json.substr(0, std::max<size_t>(size, 1));
    result += word == "NaN" ? "null" : is_beyond_64_bits(word) ? stand_in : word;
    json.remove_prefix(word.size());
  }
  return result;
}

// simdjson does not say where it stopped, so a slower parser finds the place.
std::string explain_refusal(std::string_view json) {
  if (const auto at = detail::first_invalid_utf8(json)) {
    return fmt::format(
        "byte 0x{:02X} is not UTF-8, so the file has another encoding, such as Windows-1252; save it as UTF-8, or "
        "convert it with iconv",
        static_cast<uint8_t>(json[*at]));
  }
  if (json.starts_with('[')) {
    return R"(each record must be a JSON object, but this is a JSON array; a chat is written as {"messages": [...]})";
  }
  if (!json.starts_with('{'))
    return fmt::format("each record must be a JSON object, but this begins {:?}", json.substr(0, 20));
  size_t at = std::string_view::npos;
  bool in_surrogate = false;
  try {
    std::ignore = nlohmann::json::parse(json);
  } catch (const nlohmann::json::parse_error& error) {
    at = error.byte - 1;
    in_surrogate = std::string_view(error.what()).find("invalid string: surrogate") != std::string_view::npos;
  } catch (const nlohmann::json::out_of_range&) {
    at = std::string_view::npos;
  }
  if (at == std::string_view::npos) return "this JSON object is nested too deeply";
  if (at >= json.size()) {
    return "this JSON object does not end; the file is cut short, or has an indented record among JSON Lines, which "
           "`jq -c .` puts on one line";
  }
  const std::string_view before = json.substr(0, json.find_last_not_of(" \t\r\n", at - 1) + 1);
  const std::string_view rest = json.substr(at);
  std::string_view cause = "it is not valid JSON";
  if (in_surrogate) {
    cause = "a \\u escape is half of a surrogate pair, as when a text was cut within an emoji; remove it";
  } else if (before.ends_with(',') && (rest.starts_with('}') || rest.starts_with(']'))) {
    cause = "it has a trailing comma, which JSON does not allow";
  } else if (before.ends_with('}') && rest.starts_with('{')) {
    cause = "a second object follows the first; put each on a line of its own";
  } else if (static_cast<uint8_t>(rest.front()) < ' ') {
    cause = "it has a tab or another control character that is not escaped";
  }
  const size_t shown = at - std::min<size_t>(at, 20);
  return fmt::format("the JSON object is broken at byte {}, in {:?}: {}", at + 1, json.substr(shown, 30), cause);
}

}  // namespace braid::data
