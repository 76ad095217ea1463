#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string_view>

namespace braid::detail {

/// The deepest `json_depth` that `parse_json_object` takes.
inline constexpr int64_t kDeepestJson = 32;

/// How deeply the lists and objects of a text of JSON are nested. Copying, comparing and printing a parsed value all
/// recurse that deep.
int64_t json_depth(std::string_view text);

/// Parses a JSON object from `file`. Throws a UsageError that names the file for anything else, or for deep nesting.
nlohmann::json parse_json_object(std::string_view text, const std::filesystem::path& file);

/// `value.get<int64_t>()`, which would take a fraction, and is undefined for a number beyond 64 bits. For those too,
/// this throws nlohmann's type_error.
int64_t whole_number(const nlohmann::json& value);

}  // namespace braid::detail
