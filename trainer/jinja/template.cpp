#include "jinja/template.h"

#include <braid/error.h>

#include "jinja/interpreter.h"

namespace braid::jinja {
namespace {

constexpr size_t kLargestSource = 1 << 20;

/// A limit is a constant, and an amount for each value and each byte of text in the variables.
struct Limit {
  int64_t constant;
  int64_t per_value;
  int64_t per_byte;
};
constexpr Limit kSteps = {2'000'000, 4000, 100};
constexpr Limit kMemory = {64 << 20, 4000, 200};
constexpr Limit kOutput = {1 << 20, 1000, 16};

struct InputSize {
  void add(const Value& value) {
    ++values;
    if (const Text* text = value.if_text()) bytes += static_cast<int64_t>(text->size());
    if (const Mapping* mapping = value.if_mapping()) add(mapping->entries);
    if (const Sequence* sequence = value.if_sequence()) {
      for (const Value& item : sequence->items) add(item);
    }
  }
  void add(const Entries& entries) {
    for (const auto& [key, value] : entries) {
      add(key);
      add(value);
    }
  }
  int64_t allows(const Limit& limit) const {
    return limit.constant + (limit.per_value * values) + (limit.per_byte * bytes);
  }

  int64_t values = 0;
  int64_t bytes = 0;
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kLargestSource)
    throw UsageError("line 1: the template has {} bytes, but at most {} are allowed", source.size(), kLargestSource);
  statements_ = std::make_shared<const Block>(parse(source));
}

Text Template::render(const Entries& variables, const std::tm& now) const {
  InputSize input;
  input.add(variables);
  const Budget budget(input.allows(kSteps), input.allows(kMemory));
  return interpret(*statements_, variables, now, input.allows(kOutput));
}

}  // namespace braid::jinja
