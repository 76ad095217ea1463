#include <braid/error.h>
#include <braid/schedule/csv.h>

#include "schedule/index.h"
#include "schedule/play.h"
#include "support/choices.h"
#include "support/files.h"
#include "support/unicode.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <vector>

namespace braid::schedule {
namespace {

constexpr size_t kLargestCsvMib = 256;
constexpr std::string_view kDigits = "0123456789";

/// Reads the text in one sweep. Since no action holds a comma, a semicolon, a quote or a blank, all of these just
/// separate actions, whichever of them the program that saved the file chose. So do the brackets of an overlapped pair.
class CsvReader {
 public:
  CsvReader(std::string_view text, std::string_view source) : text_(text), source_(source) {
    for (int kind = 0; kind <= static_cast<int>(Kind::ReduceGrad); ++kind) {
      kinds_.emplace_back(to_string(static_cast<Kind>(kind)));
    }
  }

  Schedule read() && {
    read_declared_separator();
    while (at_ < text_.size()) read_line();
    try {
      detail::drop_blocking_transfers(schedule_);
    } catch (const detail::Fault& fault) {
      const auto [rank, position] = fault.place();
      if (rank == detail::kAbsent) throw UsageError("{}: {}", source_, fault.what());
      if (position == detail::kAbsent) throw UsageError("{}:{}: {}", source_, line_of(offsets_[rank][0]), fault.what());
      throw error(offsets_[rank][position], fault.what());
    }
    return std::move(schedule_);
  }

 private:
  /// The length in bytes of the separator at the cursor, or 0.
  size_t separator() const {
    if (separators_.find(text_[at_]) != std::string::npos) return 1;
    return text_.substr(at_).starts_with("\xC2\xA0") ? 2 : 0;  // a no-break space
  }

  /// Excel takes a first line of `sep=;` to name the separator.
  void read_declared_separator() {
    const size_t start = text_.starts_with('"') ? 1 : 0;
    if (braid::detail::lowercase(text_.substr(start, 4)) != "sep=") return;
    at_ = start + 4;
    if (!at_line_end()) separators_ += text_[at_++];
  }

  bool at_line_end() const { return at_ == text_.size() || text_[at_] == '\n'; }

  std::string_view take_word() {
    const size_t start = at_;
    while (!at_line_end() && separator() == 0 && (at_ == start || text_[at_] != ')')) ++at_;
    return text_.substr(start, at_ - start);
  }

  void read_line() {
    std::vector<Action> actions;
    std::vector<size_t> offsets;
    size_t open = std::string_view::npos;
    while (!at_line_end()) {
      const size_t start = at_;
      if (const size_t length = separator()) {
        at_ += length;
      } else if (text_[at_] == '(' && open == std::string_view::npos) {
        open = at_++;
      } else if (text_[at_] == ')' && open != std::string_view::npos) {
        if (braid::detail::lowercase(take_word()) != ")overlap_f_b") throw error(start, "expected ')OVERLAP_F_B'");
        open = std::string_view::npos;
      } else {
        actions.push_back(parse_action(take_word(), start));
        offsets.push_back(start);
      }
    }
    if (open != std::string_view::npos) throw error(open, "'(' is not closed; a pair is written (0F3;3B1)OVERLAP_F_B");
    ++at_;
    if (actions.empty()) return;
    schedule_.ranks.push_back(std::move(actions));
    offsets_.push_back(std::move(offsets));
  }

  Action parse_action(std::string_view word, size_t offset) const {
    const size_t name_start = word.find_first_not_of(kDigits);
    if (name_start == 0 || name_start == std::string_view::npos) {
      throw error(offset,
                  fmt::format("{:?} is not an action; write stage, kind and microbatch, as in 2F0, with one line "
                              "for each rank and no header",
                              excerpt(word)));
    }
    const size_t name_end = word.find_last_not_of(kDigits) + 1;
    const std::string_view name = word.substr(name_start, name_end - name_start);
    const auto kind = std::ranges::find_if(kinds_, [&](const std::string& upper) {
      return std::ranges::equal(name, upper, [](char a, char b) { return a == b || (a >= 'a' && a - 'a' == b - 'A'); });
    });
    if (kind == kinds_.end()) {
      throw error(offset, fmt::format("{:?} has an unknown kind; {}", excerpt(word),
                                      braid::detail::suggest(excerpt(name), kinds_)));
    }
    const auto number = [&](std::string_view digits) {
      int value = -1;
      if (!digits.empty() && std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc{}) {
        throw error(offset, fmt::format("{:?} has too large a number", excerpt(word)));
      }
      return value;
    };
    return {number(word.substr(0, name_start)), static_cast<Kind>(kind - kinds_.begin()),
            number(word.substr(name_end))};
  }

  static std::string_view excerpt(std::string_view word) { return word.substr(0, 40); }

  int64_t line_of(size_t offset) const { return std::ranges::count(text_.substr(0, offset), '\n') + 1; }

  UsageError error(size_t offset, std::string_view message) const {
    const size_t line_start = text_.substr(0, offset).rfind('\n') + 1;  // npos + 1 is 0
    return UsageError("{}:{}:{}: {}", source_, line_of(offset), offset - line_start + 1, message);
  }

  std::string_view text_;
  std::string_view source_;
  std::string separators_ = ",;\"' \t\r";
  std::vector<std::string> kinds_;
  size_t at_ = 0;
  Schedule schedule_;
  std::vector<std::vector<size_t>> offsets_;  // of each action in the text
};

}  // namespace

Schedule read_csv(const std::filesystem::path& path) {
  std::error_code unknown;
  if (is_character_file(path, unknown) || is_block_file(path, unknown)) {
    throw UsageError("'{}' is a device; a schedule is a CSV file with a line for each rank", path.string());
  }
  return parse_csv(braid::detail::read_text(path, kLargestCsvMib), path.string());
}

Schedule parse_csv(std::string_view text, std::string_view source_name) {
  return CsvReader(braid::detail::decode_text(text), source_name).read();
}

std::string to_csv(const Schedule& schedule) {
  std::string text;
  for (const auto& actions : schedule.ranks) {
    for (const char* separator = ""; const Action& action : actions) {
      text += std::exchange(separator, ",");
      text += to_string(action);
    }
    text += '\n';
  }
  return text;
}

}  // namespace braid::schedule
