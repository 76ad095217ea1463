#include "support/json.h"

#include <braid/error.h>

#include <cmath>

namespace braid::detail {

// The parser's callback could limit the depth too, but it makes parsing quadratic in the size of an object.
int64_t json_depth(std::string_view text) {
  int64_t deepest = 0;
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++at;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == '[' || letter == '{') {
      deepest = std::max(deepest, ++depth);
    }
  }
  return deepest;
}

nlohmann::json parse_json_object(std::string_view text, const std::filesystem::path& file) {
  using Json = nlohmann::json;
  if (json_depth(text) > kDeepestJson)
    throw UsageError("'{}' has JSON nested more than {} levels deep", file.string(), kDeepestJson);
  try {
    Json parsed = Json::parse(text);
    if (!parsed.is_object()) throw UsageError("'{}' must hold a JSON object", file.string());
    return parsed;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw UsageError("'{}' has bad JSON:{}", file.string(), message.substr(message.find(']') + 1));
  }
}

int64_t whole_number(const nlohmann::json& value) {
  constexpr int kWrongType = 302;
  if (value.is_number_integer() && (!value.is_number_unsigned() || value.get<int64_t>() >= 0))
    return value.get<int64_t>();
  const double number = value.is_number_float() ? value.get<double>() : NAN;
  if (std::floor(number) == number && std::abs(number) < 0x1p63) return value.get<int64_t>();
  throw nlohmann::json::type_error::create(
      kWrongType,
      fmt::format("expected a whole number, but found {}", value.is_number() ? value.dump() : value.type_name()),
      &value);
}

}  // namespace braid::detail
