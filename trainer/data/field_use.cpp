#include "data/field_use.h"

#include <braid/error.h>

#include <fmt/ranges.h>

namespace braid::data {

void FieldUse::add_unused(std::string_view name) {
  constexpr size_t kLongestName = 100;
  name = name.substr(0, kLongestName);
  if (unused.contains(name)) return;
  unused.emplace(name);
  if (unused.size() > kMostFieldsNamed + 1) unused.erase(std::prev(unused.end()));
}

void FieldUse::add(const FieldUse& other) {
  texts += other.texts;
  pairs += other.pairs;
  chats += other.chats;
  for (const std::string& name : other.unused) add_unused(name);
}

void FieldUse::check_were_used(const JsonFields& fields) const {
  const std::string others =
      unused.empty() ? "" : fmt::format(", and the other fields are [{}]", fmt::join(unused, ", "));
  if (fields.sets_text() && texts == 0 && pairs + chats > 0) {
    throw UsageError("the text field is set to '{}', but no line or row has that field; they {}{}", fields.text,
                     pairs > 0 ? fmt::format("have '{}' and '{}'", fields.prompt, fields.completion) : "are chats",
                     others);
  }
  if (fields.sets_pair() && pairs == 0) {
    throw UsageError(
        "the prompt and completion fields are set to '{}' and '{}', but no line or row was read that way; they {}{}",
        fields.prompt, fields.completion,
        chats > 0 ? "are chats" : fmt::format("have the text field '{}'", fields.text), others);
  }
}

std::vector<std::string> FieldUse::notices(const JsonFields& fields) const {
  std::vector<std::string> ways;
  if (pairs > 0) ways.push_back(fmt::format("{} as '{}' and '{}'", pairs, fields.prompt, fields.completion));
  if (chats > 0) ways.push_back(fmt::format("{} as chats", chats));
  if (texts > 0) ways.push_back(fmt::format("{} as '{}'", texts, fields.text));
  std::vector<std::string> notices;
  if (ways.size() > 1)
    notices.push_back(fmt::format("the records were read in several ways: {}", fmt::join(ways, "; ")));
  if (!unused.empty()) {
    notices.push_back(fmt::format("these fields of the records are not used: {}{}", fmt::join(unused, ", "),
                                  unused.size() > kMostFieldsNamed ? ", and perhaps more" : ""));
  }
  return notices;
}

}  // namespace braid::data
