#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string_view>

namespace braid::detail {

/// Parses a JSON object from `file`. Throws a UsageError that names the file for anything else, or for deep nesting.
nlohmann::json parse_json_object(std::string_view text, const std::filesystem::path& file);

}  // namespace braid::detail
