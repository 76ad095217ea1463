#pragma once

// What every reader of records gives, whatever the format: each record as the text of a JSON object. So one parser
// picks the fields, and the same records give the same tokens in each format.

#include <braid/error.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace braid::data {

/// A fault in the record that is being read. The catcher adds the record's file and row to the message.
class BadRecord : public UsageError {
 public:
  using UsageError::UsageError;
};

/// Consecutive rows of a file. Any one thread may go through them, while their reader reads on.
struct Rows {
  /// Takes a row's JSON, or an empty text for a row that holds no record.
  using Visit = std::function<void(std::string_view)>;

  std::function<void(const Visit&)> for_each;  ///< Throws a BadRecord for the row after the last that it visited.
  size_t bytes = 0;                            ///< About how much text the rows hold.
  int64_t position = 0;                        ///< About how much of the file has been read with them.
  bool holds_only_strings = false;             ///< As CSV does, where a list has to be written as a string.
};

/// Takes the rows of a file, in order.
using TakeRows = std::function<void(Rows)>;

/// About how much text a reader puts in one `Rows`.
inline constexpr size_t kBytesOfRows = 256 << 10;

}  // namespace braid::data
