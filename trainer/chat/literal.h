#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string_view>

namespace braid::chat {

/// The list or object that a cell of a table spells: in JSON, or as Python prints lists, dicts and NumPy's arrays,
/// which is what `to_csv` of pandas and datasets writes. Returns nothing for other text, or for very deep nesting.
std::optional<nlohmann::ordered_json> parse_literal(std::string_view text);

/// The same for JSON alone.
std::optional<nlohmann::ordered_json> parse_structure(std::string_view text);

}  // namespace braid::chat
