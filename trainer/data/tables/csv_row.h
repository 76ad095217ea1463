#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

struct CsvRow {
  std::vector<std::string> cells;
  bool is_quoted = false;        ///< Whether any cell is in quotes.
  bool has_stray_quote = false;  ///< Whether a cell goes on after its closing quote.

  /// How many cells hold more than spaces.
  size_t filled_cells() const;
};

/// Removes the first row from `text`. Nothing if no line end outside quotes ends that row.
std::optional<CsvRow> take_csv_row(std::string_view& text, char separator);

/// The position after the last whole row, or 0.
size_t after_last_csv_row(std::string_view text, char separator);

}  // namespace braid::data
