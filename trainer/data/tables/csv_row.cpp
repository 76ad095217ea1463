// Arrow's CSV parser, a row at a time. Its table reader would need every row to be as wide as the first, which a title
// is not, and would refuse a cell that is longer than a block.

#include "data/tables/csv_row.h"

#include "data/tables/readers.h"

#include <arrow/buffer.h>
#include <arrow/csv/chunker.h>
#include <arrow/csv/parser.h>
#include <arrow/memory_pool.h>

#include <algorithm>

namespace braid::data {
namespace {

arrow::csv::ParseOptions options_for(char separator) {
  arrow::csv::ParseOptions options;
  options.delimiter = separator;
  options.newlines_in_values = true;
  options.ignore_empty_lines = false;
  return options;
}

/// The position after the first line end from `at` on, or the size of `text`.
size_t after_line_end(std::string_view text, size_t at) {
  while (at < text.size() && text[at] != '\n' && text[at] != '\r') ++at;
  if (at >= text.size()) return text.size();
  return at + (text.substr(at, 2) == "\r\n" ? 2 : 1);
}

// The parser drops the quotes of a cell such as `"Yes," she said`, so each cell is compared with its place in `text`.
CsvRow row_of(const arrow::csv::BlockParser& parser, std::string_view text) {
  CsvRow row;
  size_t at = 0;
  require(
      parser.VisitLastRow([&](const uint8_t* data, uint32_t size, bool is_quoted, auto... /*more in later versions*/) {
        const std::string& cell = row.cells.emplace_back(reinterpret_cast<const char*>(data), size);
        at += size + (is_quoted ? 2 + std::ranges::count(cell, '"') : 0);
        row.is_quoted.push_back(is_quoted);
        row.has_stray_quote |= at >= text.size() || (is_quoted && text[at - 1] != '"');
        ++at;
        return arrow::Status::OK();
      }));
  return row;
}

}  // namespace

size_t CsvRow::filled_cells() const {
  return std::ranges::count_if(
      cells, [](const std::string& cell) { return cell.find_first_not_of(" \t") != std::string::npos; });
}

std::vector<size_t> CsvRow::spaced_cells() const {
  std::vector<size_t> spaced;
  for (size_t i = 1; i < cells.size(); ++i) {
    if (is_quoted[i] || cells[i].empty()) continue;
    if (cells[i].front() != ' ') return {};
    spaced.push_back(i);
  }
  return spaced;
}

// The parser allocates as much as it is given, so it gets one line, and twice as much each time that is no whole row.
std::optional<CsvRow> take_csv_row(std::string_view& text, char separator) {
  for (size_t given = 0; given < text.size();) {
    given = after_line_end(text, 2 * given);
    arrow::csv::BlockParser parser(arrow::system_memory_pool(), options_for(separator), /*num_cols=*/-1,
                                   /*first_row=*/-1, /*max_num_rows=*/1);
    uint32_t parsed = 0;
    const arrow::Status status = parser.Parse(text.substr(0, given), &parsed);
    if (status.IsInvalid()) continue;  // There is no whole row, from which it could learn the number of columns.
    require(status);
    CsvRow row = row_of(parser, text.substr(0, parsed));
    text.remove_prefix(parsed);
    return row;
  }
  return std::nullopt;
}

size_t after_last_csv_row(std::string_view text, char separator) {
  if (text.ends_with('\r')) text.remove_suffix(1);  // It may yet become "\r\n".
  std::shared_ptr<arrow::Buffer> whole;
  std::shared_ptr<arrow::Buffer> rest;
  require(
      arrow::csv::MakeChunker(options_for(separator))->Process(std::make_shared<arrow::Buffer>(text), &whole, &rest));
  return whole->size();
}

}  // namespace braid::data
