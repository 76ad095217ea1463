#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string_view>

namespace braid::detail {

/// How deeply the lists and objects of a text of JSON are nested. Copying, comparing and printing a parsed value all
/// recurse that deep.
int64_t json_depth(std::string_view text);

/// Parses a JSON object from `file`. Throws a UsageError that names the file for anything else, or for deep nesting.
nlohmann::json parse_json_object(std::string_view text, const std::filesystem::path& file);

}  // namespace braid::detail
