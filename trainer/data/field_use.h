#pragma once

#include "data/prepare.h"

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data {

inline constexpr size_t kMostFieldsNamed = 20;

/// Which fields some records were read from, and which they had besides.
struct FieldUse {
  int64_t texts = 0;                          ///< The records read from the text field.
  int64_t pairs = 0;                          ///< The records read from the prompt and completion fields.
  int64_t chats = 0;                          ///< The records read from the usual fields of a chat.
  std::set<std::string, std::less<>> unused;  ///< The first few in order of name.

  void add_unused(std::string_view name);
  void add(const FieldUse& other);

  /// Throws a UsageError if the user has set a field that no record has used.
  void check_were_used(const JsonFields& fields) const;
  /// For the user: the fields that were not used, and how many records were of each kind if there were several.
  std::vector<std::string> notices(const JsonFields& fields) const;
};

}  // namespace braid::data
