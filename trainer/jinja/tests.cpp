// Jinja's tests, which follow `is`.

#include <braid/error.h>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/strings.h"

#include <map>

namespace braid::jinja {
namespace {

using Tested = const Value&;

int64_t remainder_of(Tested value, const Value& divisor) {
  if (!value.is_number()) value.refuse("a number");
  const double rest = find_operator("%")(value, divisor).number();
  return rest == 0 ? 0 : rest == 1 ? 1 : -1;
}

bool is_in_case(Tested value, Text (*to_case)(const Text&), Text (*to_other)(const Text&)) {
  const Text text = printed(value);
  return to_case(text).view() == text.view() && to_other(text).view() != text.view();
}

bool is_iterable(Tested value) {
  return value.if_text() != nullptr || value.if_sequence() != nullptr || value.if_mapping() != nullptr ||
         value.is_undefined();
}

bool is_same_object(Tested value, const Value& other) {
  return value.type_name() == other.type_name() && value.if_sequence() == other.if_sequence() &&
         value.if_mapping() == other.if_mapping() && !value.is_undefined() && equal(value, other);
}

}  // namespace

bool apply_test(std::string_view name, const Value& value, Arguments& arguments) {
  static const std::map<std::string_view, bool (*)(Tested)> kTests = {
      {"defined", [](Tested it) { return !it.is_undefined(); }},
      {"undefined", [](Tested it) { return it.is_undefined(); }},
      {"none", [](Tested it) { return it.is_none(); }},
      {"boolean", [](Tested it) { return it.is_bool(); }},
      {"true", [](Tested it) { return it.is_bool() && it.is_true(); }},
      {"false", [](Tested it) { return it.is_bool() && !it.is_true(); }},
      {"integer", [](Tested it) { return it.is_integer() && !it.is_bool(); }},
      {"float", [](Tested it) { return it.is_float(); }},
      {"number", [](Tested it) { return it.is_number(); }},
      {"string", [](Tested it) { return it.if_text() != nullptr; }},
      {"mapping", [](Tested it) { return it.if_mapping() != nullptr; }},
      {"iterable", is_iterable},
      {"sequence",
       [](Tested it) { return it.if_sequence() != nullptr ? it.if_sequence()->has_positions() : is_iterable(it); }},
      {"callable", [](Tested it) { return it.if_object() != nullptr || it.is_undefined(); }},
      {"escaped", [](Tested it) { return it.if_text() != nullptr && it.text().is_markup; }},
      {"odd", [](Tested it) { return remainder_of(it, 2) == 1; }},
      {"even", [](Tested it) { return remainder_of(it, 2) == 0; }},
      {"lower", [](Tested it) { return is_in_case(it, lower, upper); }},
      {"upper", [](Tested it) { return is_in_case(it, upper, lower); }}};
  static const std::map<std::string_view, std::string_view> kComparisons = {
      {"==", "=="}, {"eq", "=="}, {"equalto", "=="}, {"!=", "!="},        {"ne", "!="}, {"<", "<"},
      {"lt", "<"},  {"<=", "<="}, {"lessthan", "<"}, {"le", "<="},        {">", ">"},   {"gt", ">"},
      {">=", ">="}, {"ge", ">="}, {"in", "in"},      {"greaterthan", ">"}};

  if (const auto test = kTests.find(name); test != kTests.end()) {
    arguments.bind({});
    return test->second(value);
  }
  if (const auto comparison = kComparisons.find(name); comparison != kComparisons.end())
    return find_operator(comparison->second)(value, arguments.bind({"other"}).required(0)).is_true();
  if (name == "divisibleby") return remainder_of(value, arguments.bind({"num"}).required(0)) == 0;
  if (name == "sameas") return is_same_object(value, arguments.bind({"other"}).required(0));
  throw UsageError("the test '{:.80}' is not supported", name);
}

}  // namespace braid::jinja
