#pragma once

#include "data/prepare.h"

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

/// What one line of JSON Lines gives to train on.
struct Record {
  std::optional<std::string_view> prompt;
  std::string_view text;  ///< The document, or the prompt's completion.
};

/// Picks the fields out of lines of JSON Lines, and keeps count of what it used and what it left.
class RecordParser {
 public:
  RecordParser(JsonFields fields, Rules rules);
  RecordParser(const RecordParser&) = delete;
  RecordParser& operator=(const RecordParser&) = delete;
  ~RecordParser();

  /// The result is valid until the next call. Throws a UsageError that gives the cause, but not the file or line.
  Record parse(std::string_view line);

  /// Throws a UsageError if the user has set a field that no line so far has used.
  void check_fields_were_used() const;
  /// For the user: the fields that were not used, and how many lines were of each kind if there were both.
  std::vector<std::string> notices() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace braid::data
