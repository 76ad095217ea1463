// Jinja's filters, with transformers' `tojson` in place of Jinja's own.

#include <braid/error.h>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/strings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

namespace braid::jinja {
namespace {

using Input = const Value&;

/// Follows a path such as "function.name". None is the empty path.
Value at_path(Value value, const Value& path) {
  if (path.is_none()) return value;
  if (path.if_text() == nullptr) return get_item(value, path);
  for (const Value& part : split(path.text(), string_value("."), -1)) {
    const std::string_view name = part.text().view();
    uint32_t index = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), index);
    value = get_item(value, error == std::errc() && end == name.data() + name.size() ? Value(index) : part);
  }
  return value;
}

/// Each item after the key by which it is compared.
Entries with_keys(const Values& items, const Value& path, const Value& case_sensitive) {
  Entries keyed;
  for (const Value& item : items) {
    const Value key = at_path(item, path);
    keyed.emplace_back(key.if_text() != nullptr && !case_sensitive.is_true() ? lower(key.text()) : key, item);
  }
  return keyed;
}

Values sorted(Entries keyed, const Value& reverse) {
  const auto comes_first = [&](Input one, Input other) {
    return !equal(one, other) && (reverse.is_true() ? less(other, one) : less(one, other));
  };
  std::ranges::stable_sort(keyed, comes_first, &std::pair<Value, Value>::first);
  Values items;
  for (auto& entry : keyed) items.push_back(std::move(entry.second));
  return items;
}

Value sort_filter(Input value, Arguments& arguments) {
  arguments.bind({"reverse", "case_sensitive", "attribute"});
  const Value path = arguments.optional(2);
  if (path.if_text() != nullptr && contains(path, string_value(",")))
    throw UsageError("sorting by several attributes is not supported");
  return sorted(with_keys(items_of(value), path, arguments.optional(1)), arguments.optional(0));
}

Value dictsort_filter(Input value, Arguments& arguments) {
  const Value by = arguments.bind({"case_sensitive", "by", "reverse"}).optional(1, string_value("key"));
  if (by.text().view() != "key" && by.text().view() != "value") throw UsageError("dictsort sorts by 'key' or 'value'");
  return sorted(with_keys(pairs_of(value.mapping()), by.text().view() == "key" ? 0 : 1, arguments.optional(0)),
                arguments.optional(2));
}

Value unique_filter(Input value, Arguments& arguments) {
  arguments.bind({"case_sensitive", "attribute"});
  Entries seen;
  Values items;
  for (const auto& [key, item] : with_keys(items_of(value), arguments.optional(1), arguments.optional(0))) {
    if (find_entry(seen, key) != nullptr) continue;
    seen.emplace_back(key, None());
    items.push_back(item);
  }
  return {std::move(items), SequenceKind::Generator};
}

template <bool kLargest>
Value extreme_filter(Input value, Arguments& arguments) {
  arguments.bind({"case_sensitive", "attribute"});
  const Entries keyed = with_keys(items_of(value), arguments.optional(1), arguments.optional(0));
  constexpr auto kKey = &std::pair<Value, Value>::first;
  if (keyed.empty()) return {};
  return (kLargest ? std::ranges::max_element(keyed, less, kKey) : std::ranges::min_element(keyed, less, kKey))->second;
}

Value take_first(Arguments& arguments, std::string_view what) {
  if (arguments.positional.empty()) throw UsageError("a filter lacks the name of its {}", what);
  Value first = arguments.positional.front();
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

template <bool kKeeps, bool kByAttribute>
Value select_filter(Input value, Arguments& arguments) {
  const Value path = kByAttribute ? take_first(arguments, "attribute") : None();
  const Value test = arguments.positional.empty() ? None() : take_first(arguments, "test");
  Values kept;
  for (const Value& item : value.is_true() ? items_of(value) : Values()) {
    const Value tested = at_path(item, path);
    if ((test.is_none() ? tested.is_true() : apply_test(test.text().view(), tested, arguments)) == kKeeps)
      kept.push_back(item);
  }
  return {std::move(kept), SequenceKind::Generator};
}

Value map_filter(Input value, Arguments& arguments) {
  constexpr size_t kMostMaps = 8;  // Each recurses, and a string's items are strings.
  Values items = value.is_true() ? items_of(value) : Values();
  if (arguments.positional.empty()) {
    const Value otherwise = arguments.bind({"attribute", "default"}).optional(1);
    for (Value& item : items) {
      item = at_path(item, arguments.required(0));
      if (item.is_undefined() && !otherwise.is_none()) item = otherwise;
    }
  } else {
    const Value filter = take_first(arguments, "filter");
    if (filter.text().view() == "map" && arguments.positional.size() > kMostMaps)
      throw UsageError("'map' of 'map' takes at most {} more arguments", kMostMaps);
    for (Value& item : items) {
      Arguments own = arguments;
      item = apply_filter(filter.text().view(), item, own);
    }
  }
  return {std::move(items), SequenceKind::Generator};
}

Value join_filter(Input value, Arguments& arguments) {
  arguments.bind({"d", "attribute"});
  Values items = items_of(value);
  for (Value& item : items) item = printed(at_path(item, arguments.optional(1)));
  return join(items, printed(arguments.optional(0, Text())));
}

Value sum_filter(Input value, Arguments& arguments) {
  Value sum = arguments.bind({"attribute", "start"}).optional(1, 0);
  for (const Value& item : items_of(value)) sum = add(sum, at_path(item, arguments.optional(0)));
  return sum;
}

/// A string as it is, or that many spaces.
Text indentation(const Value& width) {
  return width.if_text() != nullptr ? width.text() : find_operator("*")(string_value(" "), width.integer()).text();
}

Value indent_filter(Input value, Arguments& arguments) {
  const Text indent = indentation(arguments.bind({"width", "first", "blank"}).optional(0, 4));
  const Values lines = split_lines(Text(value.text()) += "\n", /*keep_ends=*/false);
  Text result;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) result += "\n";
    if (is_first ? arguments.optional(1).is_true() : line.is_true() || arguments.optional(2).is_true())
      result += indent;
    result += line.text();
  }
  return result;
}

Value tojson_filter(Input value, Arguments& arguments) {
  arguments.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = arguments.optional(0).is_true(), .sort_keys = arguments.optional(3).is_true()};
  if (const Value indent = arguments.optional(1); !indent.is_none()) {
    style.indent = indentation(indent);
    style.item_separator = Text(",");
  }
  if (const Value separators = arguments.optional(2); !separators.is_none()) {
    style.item_separator = get_item(separators, 0).text();
    style.key_separator = get_item(separators, 1).text();
  }
  return to_json(value, style);
}

/// The number that `value` is or spells.
template <typename Number>
std::optional<Number> as_number(Input value) {
  if (value.defined().is_integer()) return static_cast<Number>(value.integer());
  if (value.is_float() && std::is_floating_point_v<Number>) return static_cast<Number>(value.number());
  if (value.if_text() == nullptr) return std::nullopt;
  const Text text = strip(value.text(), None());
  const std::string_view digits = text.view().substr(text.view().starts_with('+') ? 1 : 0);
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

Value int_filter(Input value, Arguments& arguments) {
  arguments.bind({"default"});
  if (const std::optional<int64_t> integer = as_number<int64_t>(value)) return *integer;
  const std::optional<double> number = as_number<double>(value);
  if (!number || !std::isfinite(*number)) return arguments.optional(0, 0);
  if (std::abs(*number) >= 0x1p63) throw UsageError("integers beyond 64 bits are not supported");
  return static_cast<int64_t>(*number);
}

Value float_filter(Input value, Arguments& arguments) {
  const std::optional<double> number = as_number<double>(value);
  return number ? Value(*number) : arguments.bind({"default"}).optional(0, 0.0);
}

Value round_filter(Input value, Arguments& arguments) {
  constexpr int64_t kMostDigits = 30;
  const int64_t digits = arguments.bind({"precision", "method"}).optional(0, 0).integer();
  const Value method = arguments.optional(1, string_value("common"));
  if (digits < 0 || digits > kMostDigits) throw UsageError("rounding to {} digits is not supported", digits);
  const double scale = std::pow(10.0, digits);
  if (method.text().view() == "ceil") return (std::ceil(value.number() * scale) / scale) + 0.0;
  if (method.text().view() == "floor") return (std::floor(value.number() * scale) / scale) + 0.0;
  if (method.text().view() != "common") throw UsageError("round's method must be 'common', 'ceil' or 'floor'");
  if (value.is_integer()) return value.integer();
  return as_number<double>(string_value(fmt::format("{:.{}f}", value.number(), digits))).value_or(value.number());
}

Value default_filter(Input value, Arguments& arguments) {
  const bool replaces_false = arguments.bind({"default_value", "boolean"}).optional(1).is_true();
  return value.is_undefined() || (replaces_false && !value.is_true()) ? arguments.optional(0, Text()) : value;
}

Value replace_filter(Input value, Arguments& arguments) {
  const Value count = arguments.bind({"old", "new", "count"}).optional(2);
  return replace(printed(value), printed(arguments.required(0)).view(), printed(arguments.required(1)),
                 count.is_none() ? -1 : count.integer());
}

Value first_filter(Input value) {
  const Sequence* sequence = value.if_sequence();
  if (sequence == nullptr) return value.if_text() != nullptr ? get_item(value, 0) : first_filter(iterated(value));
  if (sequence->consumed == sequence->items.size()) return {};
  return sequence->items[sequence->kind == SequenceKind::Generator ? sequence->consumed++ : 0];
}

Value last_filter(Input value) {
  if (length_of(value) == 0) return {};
  return value.if_text() != nullptr ? get_item(value, -1) : iterated(value).if_sequence()->items.back();
}

Value reverse_filter(Input value) {
  if (value.if_text() != nullptr) return get_slice(value, None(), None(), -1);
  Values items = items_of(value);
  std::ranges::reverse(items);
  const bool was_generator = value.if_sequence() != nullptr && value.if_sequence()->kind == SequenceKind::Generator;
  return {std::move(items), was_generator ? SequenceKind::List : SequenceKind::Generator};
}

Value title_filter(Input value) {
  return title(printed(value), [](int32_t previous) {
    if (previous < 0) return true;
    std::string character;
    append_code_point(character, previous);
    return is_space(character) || character.find_first_of("-({[<") != std::string::npos;
  });
}

Value safe_filter(Input value) {
  Text text = printed(value);
  text.is_markup = true;
  return text;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, Arguments& arguments) {
  static const std::map<std::string_view, Value (*)(Input)> kPlainFilters = {
      {"abs",
       [](Input it) { return it.is_float()      ? std::abs(it.number())
                             : it.integer() < 0 ? negate(it)
                                                : add(it, 0); }},
      {"capitalize", [](Input it) -> Value { return capitalize(printed(it)); }},
      {"count", [](Input it) -> Value { return length_of(it); }},
      {"e", [](Input it) -> Value { return escape_html(printed(it)); }},
      {"escape", [](Input it) -> Value { return escape_html(printed(it)); }},
      {"first", first_filter},
      {"items",
       [](Input it) { return Value(it.is_undefined() ? Values() : pairs_of(it.mapping()), SequenceKind::Generator); }},
      {"last", last_filter},
      {"length", [](Input it) -> Value { return length_of(it); }},
      {"list", [](Input it) -> Value { return items_of(it); }},
      {"lower", [](Input it) -> Value { return lower(printed(it)); }},
      {"reverse", reverse_filter},
      {"safe", safe_filter},
      {"string", [](Input it) -> Value { return printed(it); }},
      {"title", title_filter},
      {"upper", [](Input it) -> Value { return upper(printed(it)); }}};
  static const std::map<std::string_view, Value (*)(Input, Arguments&)> kFilters = {
      {"d", default_filter},
      {"default", default_filter},
      {"dictsort", dictsort_filter},
      {"float", float_filter},
      {"format",
       [](Input it, Arguments& given) -> Value {
         if (!given.named.empty()) throw UsageError("named arguments of the filter 'format' are not supported");
         return percent_format(printed(it), Value(given.positional, SequenceKind::Tuple));
       }},
      {"indent", indent_filter},
      {"int", int_filter},
      {"join", join_filter},
      {"map", map_filter},
      {"max", extreme_filter<true>},
      {"min", extreme_filter<false>},
      {"reject", select_filter<false, false>},
      {"rejectattr", select_filter<false, true>},
      {"replace", replace_filter},
      {"round", round_filter},
      {"select", select_filter<true, false>},
      {"selectattr", select_filter<true, true>},
      {"sort", sort_filter},
      {"sum", sum_filter},
      {"tojson", tojson_filter},
      {"trim",
       [](Input it, Arguments& given) -> Value { return strip(printed(it), given.bind({"chars"}).optional(0)); }},
      {"unique", unique_filter}};

  spend();
  if (const auto filter = kFilters.find(name); filter != kFilters.end()) return filter->second(value, arguments);
  const auto filter = kPlainFilters.find(name);
  if (filter == kPlainFilters.end()) throw UsageError("the filter '{:.80}' is not supported", name);
  arguments.bind({});
  return filter->second(value);
}

}  // namespace braid::jinja
