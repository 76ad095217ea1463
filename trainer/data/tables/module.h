#pragma once

// The interface of the module that links Apache Arrow. The module can call nothing of the program's but what a request
// hands it.

#include "data/pieces.h"
#include "data/records.h"

#include <string>
#include <vector>

namespace braid::data {

struct TableRequest {
  const Input& input;
  /// The columns to read. The rows give only the names of the others.
  std::vector<std::string> wanted;
  /// The sets of columns that make a record, by which the header of a CSV file is known.
  std::vector<std::vector<std::string>> sufficient;
  /// The text of a CSV file, decompressed and decoded: its start, and all of it.
  std::function<std::string(size_t size)> start_of_text;
  std::function<void(const Cutting&)> read_text;
  const TakeRows& take;
  std::vector<std::string>& notices;
};

/// Throws a BadRecord for the row after those that it has given, or a UsageError that names the file.
extern "C" void braid_read_table(const TableRequest& request);

}  // namespace braid::data
