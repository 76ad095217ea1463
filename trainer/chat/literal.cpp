#include "chat/literal.h"

#include <braid/error.h>

#include "jinja/lexer.h"
#include "support/json.h"

namespace braid::chat {
namespace {

/// Respells Python's literals, which Jinja's lexer reads, as JSON. NumPy puts no commas between the items of an array,
/// and writes an inner array as `array([...], dtype=object)`.
std::string as_json(const std::vector<jinja::Token>& tokens) {
  using Kind = jinja::Token::Kind;
  std::string json;
  for (size_t at = 1; at + 2 < tokens.size(); ++at) {
    const std::string& text = tokens[at].text;
    if (tokens[at].kind == Kind::String) {
      json += nlohmann::json(text).dump();
    } else if (text == "array" && tokens[at + 1].text == "(") {
      ++at;
    } else if (text == "," && tokens[at + 1].kind == Kind::Name && tokens[at + 1].text == "dtype") {
      at += 3;
    } else if (text != ")") {
      if (text == "{" && json.ends_with('}')) json += ',';
      json += text == "None" ? "null " : text == "True" ? "true " : text == "False" ? "false " : text;
    }
  }
  return json;
}

}  // namespace

std::optional<nlohmann::ordered_json> parse_structure(std::string_view text) {
  constexpr int64_t kDeepest = 100;
  if (detail::json_depth(text) > kDeepest) return std::nullopt;
  auto json = nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_structured()) return std::nullopt;
  return std::make_optional(std::move(json));
}

std::optional<nlohmann::ordered_json> parse_literal(std::string_view text) {
  if (auto json = parse_structure(text)) return json;
  try {
    return parse_structure(as_json(jinja::tokenize(fmt::format("{{{{ {} }}}}", text))));
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

}  // namespace braid::chat
