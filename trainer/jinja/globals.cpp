// The global functions of Jinja and transformers, and the binding of arguments.

#include <braid/error.h>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

#include <algorithm>
#include <map>

namespace braid::jinja {
namespace {

using GlobalBody = Value (*)(Arguments&, Globals&);

class GlobalFunction : public Object {
 public:
  GlobalFunction(GlobalBody body, Globals& globals) : body_(body), globals_(globals) {}
  Value call(Arguments& arguments) override { return body_(arguments, globals_); }

 private:
  GlobalBody body_;
  Globals& globals_;
};

Value make_range(Arguments& arguments, Globals&) {
  constexpr size_t kLongestRange = 100'000;  // As in Jinja's sandbox.
  const bool has_start = arguments.bind({"start", "stop", "step"}).positional.size() > 1;
  const int64_t stop = arguments.required(has_start ? 1 : 0).integer();
  const int64_t step = arguments.optional(2, 1).integer();
  if (step == 0) throw UsageError("the step of a range is zero");
  Values numbers;
  for (int64_t at = has_start ? arguments.required(0).integer() : 0; step > 0 ? at < stop : at > stop;) {
    if (numbers.size() == kLongestRange) throw UsageError("a range has more than {} numbers", kLongestRange);
    numbers.emplace_back(at);
    at = add(at, step).integer();
  }
  return {std::move(numbers), SequenceKind::Range};
}

Entries entries_from(Arguments& arguments) {
  if (arguments.positional.size() > 1) throw UsageError("a dict takes at most one positional argument");
  Entries entries;
  for (const Value& source : arguments.positional) {
    for (const Value& item : source.if_mapping() != nullptr ? pairs_of(source.mapping()) : items_of(source.defined())) {
      const Values pair = items_of(item);
      if (pair.size() != 2) item.refuse("a key and a value");
      set_entry(entries, pair[0], pair[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
  return entries;
}

/// Python's datetime writes these conversions itself, for a time without a zone.
std::string for_strftime(std::string_view format) {
  std::string result;
  for (size_t at = 0; at < format.size(); ++at) {
    const std::string_view part = format.substr(at, format[at] == '%' ? 2 : 1);
    result += part == "%f" ? "000000" : part == "%z" || part == "%Z" ? "" : part;
    at += part.size() - 1;
  }
  return result;
}

Value format_now(Arguments& arguments, Globals& globals) {
  constexpr size_t kLongestDate = 1024;
  const std::string_view format = arguments.bind({"format"}).required(0).text().view();
  spend(kLongestDate + format.size());
  std::array<char, kLongestDate> text{};
  // The space tells an empty result from one that is too long.
  const size_t size = std::strftime(text.data(), text.size(), (" " + for_strftime(format)).c_str(), &globals.now);
  if (size == 0) throw UsageError("strftime_now gives more than {} bytes", kLongestDate);
  return string_value({text.data() + 1, size - 1});
}

}  // namespace

Arguments& Arguments::bind(std::initializer_list<std::string_view> names) {
  if (positional.size() > names.size())
    throw UsageError("a call has {} arguments, where at most {} are supported", positional.size(), names.size());
  for (const auto& entry : named) {
    if (std::find(names.begin() + positional.size(), names.end(), entry.first.text().view()) == names.end())
      throw UsageError("a call has the unexpected argument '{}'", entry.first.text().view());
  }
  names_ = names;
  return *this;
}

const Value* Arguments::find(size_t index) const {
  if (index < positional.size()) return &positional[index];
  return named.empty() ? nullptr : find_entry(named, string_value(names_.at(index)));
}

const Value& Arguments::required(size_t index) const {
  const Value* value = find(index);
  if (value == nullptr) throw UsageError("a call lacks the argument '{}'", names_.at(index));
  return *value;
}

Value Arguments::optional(size_t index, Value otherwise) const {
  if (const Value* value = find(index)) return *value;
  return otherwise;
}

Value find_global(const Value& name, Globals& globals) {
  static const std::map<std::string_view, GlobalBody> kFunctions = {
      {"range", make_range},
      {"strftime_now", format_now},
      {"dict", [](Arguments& arguments, Globals&) -> Value { return entries_from(arguments); }},
      {"namespace",
       [](Arguments& arguments, Globals& shared) -> Value {
         return &shared.namespaces.emplace_back(Namespace{entries_from(arguments)});
       }},
      {"raise_exception",
       [](Arguments& arguments, Globals&) -> Value {
         throw UsageError("the template says: {:.1000}", printed(arguments.bind({"message"}).required(0)).view());
       }},
      {"cycler", [](Arguments&, Globals&) -> Value { throw UsageError("the function 'cycler' is not supported"); }},
      {"joiner", [](Arguments&, Globals&) -> Value { throw UsageError("the function 'joiner' is not supported"); }},
      {"lipsum", [](Arguments&, Globals&) -> Value { throw UsageError("the function 'lipsum' is not supported"); }}};
  const auto found = kFunctions.find(name.text().view());
  if (found == kFunctions.end()) return name.as_missing_key();
  return {make_counted<GlobalFunction>(found->second, globals)};
}

Values pairs_of(const Mapping& mapping) {
  Values pairs;
  for (const auto& [key, value] : mapping.entries) pairs.emplace_back(Values{key, value}, SequenceKind::Tuple);
  return pairs;
}

}  // namespace braid::jinja
