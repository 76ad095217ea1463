#pragma once

#include "data/tokens.h"

#include <functional>
#include <optional>
#include <vector>

namespace braid::data {

/// The records in some parts of a corpus. A record that reaches beyond a part ends with it.
struct Records {
  Tokens tokens;
  std::vector<Span> spans;
  std::optional<int32_t> separator;  ///< The token that ends a record, in files without an index.

  /// Calls `visit` for each record in turn, in memory that does not grow with them. Shows `activity` and its progress
  /// on a terminal.
  void for_each(std::string_view activity, const std::function<void(Span)>& visit) const;
};

/// Reads a mask from front to back, a block at a time.
class MaskReader {
 public:
  explicit MaskReader(Tokens tokens) : tokens_(std::move(tokens)) {}

  struct Trained {
    int64_t count = 0;
    int64_t end = 0;  ///< The position after the last such token, if there is one.
  };
  /// The tokens of `span` that are trained on.
  Trained trained_in(Span span);

 private:
  Tokens tokens_;
  bool has_mask_ = tokens_.has_mask();
  Span held_;
  std::vector<int64_t> mask_;
};

}  // namespace braid::data
