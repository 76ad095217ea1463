#pragma once

#include "data/inputs.h"
#include "data/records.h"

namespace braid::data {

/// Whether a file of JSON holds an array of records, or indented records, and not JSON Lines.
bool holds_json_array(const std::filesystem::path& file);

/// Each line is a row.
void read_json_lines(const std::filesystem::path& file, Rules rules, const TakeRows& take);

/// Each element is a row. The elements may also follow each other without an array around them, as jq prints them.
void read_json_array(const std::filesystem::path& file, const TakeRows& take);

}  // namespace braid::data
