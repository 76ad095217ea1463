#include "data/tables/csv_header.h"
#include "data/tables/json_row.h"
#include "data/tables/readers.h"

#include <arrow/util/string.h>

#include <algorithm>

namespace braid::data {
namespace {

/// Turns the rows below a header into JSON, in which every cell is a string.
class CsvTable {
 public:
  CsvTable(CsvHeader header, const std::vector<std::string>& wanted)
      : header_(std::move(header)), layout_(header_.names, wanted), width_(header_.names.size()) {
    while (header_.names[width_ - 1].empty()) --width_;
  }

  void for_each(std::string_view text, const Rows::Visit& visit) const {
    for (std::string json; !text.empty();) {
      std::optional<CsvRow> row = take_csv_row(text, header_.separator);
      if (!row) throw BadRecord("a cell opens a quote that is never closed; {}, or the file is cut short", kQuoting);
      json.clear();
      if (holds_record(*row)) {
        if (is_spaced_) remove_spaces(*row);
        check(*row);
        layout_.write(json, [&](size_t i) { append_json_string(row->cells[layout_.indices()[i]], json); });
      }
      visit(json);
    }
  }

 private:
  static constexpr std::string_view kQuoting =
      "a cell with a quote, a separator or a line end must be in quotes, with its own quotes doubled";

  // In a table of one column, "" is how an empty text is written. Files that were joined repeat their header.
  bool holds_record(const CsvRow& row) const {
    if (header_.names.size() == 1) return row.is_quoted.front() || row.filled_cells() > 0;
    return row.filled_cells() > 0 && row.cells != header_.row.cells;
  }

  static void remove_spaces(CsvRow& row) {
    for (const size_t index : row.spaced_cells()) {
      if (row.cells[index].erase(0, 1).starts_with('"'))
        throw BadRecord("a space stands between a separator and a cell's opening quote; remove that space");
    }
  }

  void check(const CsvRow& row) const {
    if (row.has_stray_quote) throw BadRecord("a cell goes on after its closing quote; {}", kQuoting);
    size_t width = row.cells.size();
    while (width > width_ && row.cells[width - 1].empty()) --width;
    if (width >= width_ && width <= header_.names.size()) return;
    throw BadRecord("this row has {} cell{}, but the header has {}, with {:?} between them; {}", width,
                    width == 1 ? "" : "s", width_, header_.separator, kQuoting);
  }

  CsvHeader header_;
  RowLayout layout_;
  size_t width_;  // Up to the last column that has a name.
  // Whether a space belongs to the separator. A header that is padded on both sides says nothing about the rows.
  bool is_spaced_ = !header_.row.spaced_cells().empty() &&
                    header_.row.cells.front() == arrow::internal::TrimString(header_.row.cells.front());
};

}  // namespace

void read_csv(const TableRequest& request) {
  const std::optional<CsvHeader> header = find_csv_header(request);
  if (!header) return;
  if (header->titles > 0) {
    request.notices.push_back(
        fmt::format("skipped the text above the header in row {} of '{}'", header->rows, request.input.path.string()));
  }
  request.take({[rows = header->rows](const Rows::Visit& visit) {
    for (int64_t row = 0; row < rows; ++row) visit({});
  }});

  const auto table = std::make_shared<const CsvTable>(*header, request.wanted);
  size_t skipped = header->bytes;
  const auto find_cut = [&](std::string_view text) {
    return skipped + after_last_csv_row(text.substr(skipped), header->separator);
  };
  const auto take = [&](std::string piece, bool is_last, int64_t position) {
    piece.erase(0, std::exchange(skipped, 0));
    if (is_last) piece += '\n';
    const size_t bytes = piece.size();
    request.take({[table, text = std::move(piece)](const Rows::Visit& visit) { table->for_each(text, visit); }, bytes,
                  position, /*holds_only_strings=*/true});
  };
  request.read_text({find_cut, take, "this row, which may lack a closing quote,"});
}

}  // namespace braid::data
