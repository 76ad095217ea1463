#pragma once

#include "data/tables/csv_row.h"
#include "data/tables/module.h"

namespace braid::data {

struct CsvHeader {
  char separator = ',';
  CsvRow row;                      ///< As it is written.
  std::vector<std::string> names;  ///< Without spaces around them, and spelt as the wanted column if they name one.
  int64_t rows = 0;                ///< The rows up to and including the header.
  size_t bytes = 0;                ///< The length of those rows.
  int64_t titles = 0;              ///< The rows above the header that are not empty.
};

/// Finds the first row that, with one of the usual separators, names a sufficient set of columns. Nothing if the file
/// is blank. Throws a UsageError that names the file if there is no such row near its top.
std::optional<CsvHeader> find_csv_header(const TableRequest& request);

}  // namespace braid::data
