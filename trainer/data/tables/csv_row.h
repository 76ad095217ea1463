#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

struct CsvRow {
  std::vector<std::string> cells;
  std::vector<bool> is_quoted;   ///< For each cell.
  bool has_stray_quote = false;  ///< Whether a cell goes on after its closing quote.

  /// How many cells hold more than spaces.
  size_t filled_cells() const;
  /// The cells that follow a separator and a space, as people type them. None if any other cell, apart from those that
  /// are empty or in quotes, follows a separator directly.
  std::vector<size_t> spaced_cells() const;
};

/// Removes the first row from `text`. Nothing if no line end outside quotes ends that row.
std::optional<CsvRow> take_csv_row(std::string_view& text, char separator);

/// The position after the last whole row, or 0.
size_t after_last_csv_row(std::string_view text, char separator);

}  // namespace braid::data
