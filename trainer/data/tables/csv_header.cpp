#include "data/tables/csv_header.h"

#include <fmt/ranges.h>

#include <arrow/util/string.h>

#include <algorithm>

namespace braid::data {
namespace {

constexpr int64_t kMostRowsAbove = 100;

/// The separator of a table with one column, in which no character separates anything.
constexpr char kNoSeparator = '\xFF';

std::vector<std::string> column_names(const CsvRow& row, const std::vector<std::string>& wanted) {
  std::vector<std::string> names;
  for (const std::string& cell : row.cells) names.push_back(arrow::internal::TrimString(cell));
  for (const std::string& name : wanted) {
    if (std::ranges::count(names, name) > 0) continue;
    const auto is_it = [&](const std::string& other) {
      return arrow::internal::AsciiEqualsCaseInsensitive(other, name) && std::ranges::count(wanted, other) == 0;
    };
    std::ranges::replace_if(names, is_it, name);
  }
  return names;
}

bool suffice(const std::vector<std::string>& names, const TableRequest& request) {
  return std::ranges::any_of(request.sufficient, [&](const std::vector<std::string>& set) {
    return std::ranges::all_of(set, [&](const std::string& name) { return std::ranges::count(names, name) > 0; });
  });
}

// A title such as "Messages" names a column too, and gives way to a wider header in the next row that is not empty. A
// row of data may have a cell such as "text", and is no header if an unbroken table that is as wide leads up to it.
std::optional<CsvHeader> header_with(char separator, std::string_view start, const TableRequest& request) {
  std::optional<CsvHeader> found;
  std::string_view rest = start;
  size_t width_above = 0;  // The width of the first row since the last empty one.
  for (int64_t rows = 1, titles = 0; rows <= kMostRowsAbove; ++rows) {
    const std::optional<CsvRow> row = take_csv_row(rest, separator);
    if (!row) break;
    const size_t width = row->filled_cells();
    if (width == 0) width_above = 0;
    if (width == 0 || (rows == 1 && start.starts_with("sep="))) continue;
    std::vector<std::string> names = column_names(*row, request.wanted);
    const bool is_header = suffice(names, request) && (width > width_above || width_above == 1);
    if (found && (!is_header || width == 1)) break;
    if (is_header) found = {separator, *row, std::move(names), rows, start.size() - rest.size(), titles};
    if (is_header && width > 1) break;
    if (width_above == 0) width_above = width;
    ++titles;
  }
  return found;
}

// The earlier header counts, since the wrong separator may find one inside a long cell. But a single cell may be a
// title, or the whole of a header that another separator divides.
bool is_better(const CsvHeader& header, const CsvHeader& other) {
  const auto rank = [](const CsvHeader& of) {
    return std::pair(of.titles + (of.names.size() == 1 ? 1 : 0), -std::ssize(of.names));
  };
  return rank(header) < rank(other);
}

[[noreturn]] void refuse_header(std::string_view first_line, const TableRequest& request) {
  std::vector<std::string> sets;
  for (const auto& set : request.sufficient) sets.push_back(fmt::format("'{}'", fmt::join(set, "' and '")));
  throw UsageError(
      "'{}' is read as CSV or TSV, and needs a header with the column {}, but begins {:?}; name your columns as the "
      "text, prompt or completion field, or add a header",
      request.input.path.string(), fmt::join(sets, ", or "), first_line.substr(0, 200));
}

}  // namespace

std::optional<CsvHeader> find_csv_header(const TableRequest& request) {
  std::string start = request.start_of_text(kBytesOfRows);
  if (start.size() < kBytesOfRows) start += '\n';
  const size_t first = start.find_first_not_of(" \t\r\n");
  if (first == std::string::npos && start.size() < kBytesOfRows) return std::nullopt;
  // Excel takes the separator from a first line such as "sep=;".
  const bool is_declared = start.starts_with("sep=") && start.find_first_of("\r\n") == 5;
  std::optional<CsvHeader> best;
  for (const char separator : is_declared ? start.substr(4, 1) : ",;\t|") {
    std::optional<CsvHeader> header = header_with(separator, start, request);
    if (header && (!best || is_better(*header, *best))) best = std::move(header);
  }
  if (!best) {
    const std::string_view text = std::string_view(start).substr(std::min(first, start.size()));
    refuse_header(text.substr(0, text.find_first_of("\r\n")), request);
  }
  if (best->names.size() == 1) best->separator = kNoSeparator;
  return best;
}

}  // namespace braid::data
