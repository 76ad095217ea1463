#include "data/json_reader.h"

#include "data/formats.h"
#include "data/json_text.h"
#include "data/pieces.h"
#include "support/unicode.h"

#include <algorithm>
#include <vector>

namespace braid::data {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";

/// After the last line end. A "\r" at the very end may yet become "\r\n".
size_t after_last_line(std::string_view text) {
  if (text.ends_with('\r')) text.remove_suffix(1);
  return text.find_last_of("\r\n") + 1;
}

/// Removes and returns what comes before the first `separator`, and removes that too.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

/// Without a byte-order mark before it, as joined files have, and without a comma after it, as pasted records have.
std::string_view bare_record(std::string_view line) {
  if (line.starts_with(detail::kUtf8Mark)) line.remove_prefix(detail::kUtf8Mark.size());
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  line = line.substr(0, line.find_last_not_of(" \t") + 1);
  if (line.ends_with(',')) line.remove_suffix(1);
  return line;
}

// A line ends with "\n", "\r\n" or "\r". JSON's strings hold none of these.
void for_each_line(std::string_view text, const Rows::Visit& visit) {
  while (!text.empty()) {
    std::string_view lines = take_until(text, '\n');
    if (lines.empty()) visit({});
    while (!lines.empty()) visit(bare_record(take_until(lines, '\r')));
  }
}

/// The length of the object that `text` begins with, to judge by its braces, or npos if it does not end in `text`.
size_t length_of_object(std::string_view text) {
  int64_t depth = 0;
  for (size_t at = 0; at < text.size();) {
    const char byte = text[at];
    at = byte == '"' ? after_json_string(text, at) : at + 1;
    if (byte == '{') ++depth;
    if (byte == '}' && --depth == 0) return at;
  }
  return std::string_view::npos;
}

/// Finds the elements of an array in one piece of its text after another. The parser checks each element later.
class ArrayScanner {
 public:
  struct Element {
    size_t begin;
    size_t size;
  };

  /// Finds the whole elements in `text`, and returns where the first incomplete one begins.
  size_t scan(std::string_view text, bool is_last) {
    constexpr size_t kShownOfOthers = 20;
    for (size_t at = 0; at < text.size();) {
      const char byte = text[at];
      if (byte == ',' || kJsonSpace.find(byte) != std::string_view::npos) {
        ++at;
      } else if (byte == (is_open_ ? ']' : '[')) {
        is_open_ = !is_open_;
        ++at;
      } else {
        const size_t size = byte == '{' ? length_of_object(text.substr(at)) : kShownOfOthers;
        if (size > text.size() - at && !is_last) return at;
        at += elements_.emplace_back(Element{at, std::min(size, text.size() - at)}).size;
      }
    }
    return text.size();
  }

  std::vector<Element> take_elements() { return std::exchange(elements_, {}); }
  bool is_open() const { return is_open_; }

 private:
  std::vector<Element> elements_;
  bool is_open_ = false;
};

void for_each_element(std::string_view text, const std::vector<ArrayScanner::Element>& elements, int64_t first_line,
                      const Rows::Visit& visit) {
  for (const auto& [begin, size] : elements) {
    try {
      visit(text.substr(begin, size));
    } catch (const UsageError& error) {
      throw BadRecord("{} (the record begins on line {})", error.what(),
                      first_line + std::ranges::count(text.substr(0, begin), '\n'));
    }
  }
}

}  // namespace

bool holds_json_array(const std::filesystem::path& file) {
  const std::string start = first_text(file);
  const size_t first = start.find_first_not_of(kJsonSpace);
  if (first == std::string::npos) return false;
  const size_t next = start.find_first_not_of(" \t", first + 1);
  return start[first] == '[' ||
         (start[first] == '{' && next != std::string::npos && (start[next] == '\n' || start[next] == '\r'));
}

void read_json_lines(const std::filesystem::path& file, Rules rules, const TakeRows& take) {
  const auto take_piece = [&](std::string piece, bool /*is_last*/, int64_t position) {
    const size_t bytes = piece.size();
    take({[text = std::move(piece)](const Rows::Visit& visit) { for_each_line(text, visit); }, bytes, position});
  };
  read_in_pieces(file, kBytesOfRows, rules, {after_last_line, take_piece, "this line"});
}

void read_json_array(const std::filesystem::path& file, const TakeRows& take) {
  ArrayScanner scanner;
  int64_t line = 1;
  const auto find_cut = [&](std::string_view text) { return scanner.scan(text, /*is_last=*/false); };
  const auto take_piece = [&](std::string piece, bool is_last, int64_t position) {
    if (is_last) scanner.scan(piece, is_last);
    const size_t bytes = piece.size();
    const int64_t first_line = std::exchange(line, line + std::ranges::count(piece, '\n'));
    take({[text = std::move(piece), elements = scanner.take_elements(), first_line](const Rows::Visit& visit) {
            for_each_element(text, elements, first_line, visit);
          },
          bytes, position});
  };
  read_in_pieces(file, kBytesOfRows, Rules::Current,
                 {find_cut, take_piece, "this record, which may lack a closing quote or brace,"});
  if (scanner.is_open()) throw BadRecord("the file ends before the ']' that closes its JSON array, so it is cut short");
}

}  // namespace braid::data
