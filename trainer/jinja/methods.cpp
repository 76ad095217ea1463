// The methods of Python's str, dict and list.

#include <braid/error.h>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/strings.h"
#include "support/unicode.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <map>

namespace braid::jinja {
namespace {

using Self = const Value&;
using MethodBody = Value (*)(Self, Arguments&);
/// A null body is that of a method that Python has and braid lacks.
using MethodTable = std::map<std::string_view, MethodBody>;

class BoundMethod : public Object {
 public:
  BoundMethod(const MethodTable::value_type& method, Value receiver)
      : method_(method), receiver_(std::move(receiver)) {}

  Value call(Arguments& arguments) override {
    if (method_.second == nullptr)
      throw UsageError("the method '{}' of a {} is not supported", method_.first, receiver_.type_name());
    return method_.second(receiver_, arguments);
  }
  int depth() const override { return receiver_.depth() + 1; }

 private:
  const MethodTable::value_type& method_;
  Value receiver_;
};

template <Ends kEnds>
Value strip_method(Self self, Arguments& arguments) {
  return strip(self.text(), arguments.bind({"chars"}).optional(0), kEnds);
}

template <auto kSplit>
Value split_method(Self self, Arguments& arguments) {
  arguments.bind({"sep", "maxsplit"});
  return kSplit(self.text(), arguments.optional(0), arguments.optional(1, -1).integer());
}

template <auto kMap>
Value case_method(Self self, Arguments& arguments) {
  arguments.bind({});
  return kMap(self.text());
}

/// The part of `self` that the arguments `start` and `end` of a search select.
Value searched_part(Self self, Arguments& arguments) {
  if (arguments.bind({"sub", "start", "end"}).positional.size() <= 1) return self;
  return get_slice(self, arguments.optional(1), arguments.optional(2), None());
}

template <bool kAtStart>
Value has_affix(Self self, Arguments& arguments) {
  const Value part = searched_part(self, arguments);
  const Value& affixes = arguments.required(0);
  const bool are_several = affixes.if_sequence() != nullptr && affixes.if_sequence()->kind == SequenceKind::Tuple;
  return std::ranges::any_of(are_several ? items_of(affixes) : Values{affixes}, [&](const Value& affix) {
    spend_on_bytes(affix.text().size());
    const std::string_view text = part.text().view();
    return kAtStart ? text.starts_with(affix.text().view()) : text.ends_with(affix.text().view());
  });
}

template <bool kAtStart>
Value remove_affix(Self self, Arguments& arguments) {
  const size_t size = arguments.bind({"affix"}).required(0).text().size();
  if (!has_affix<kAtStart>(self, arguments).is_true()) return self;
  return kAtStart ? self.text().slice(size, self.text().size()) : self.text().slice(0, self.text().size() - size);
}

template <bool kLast, bool kMustFind>
Value find_method_of_text(Self self, Arguments& arguments) {
  const Value part = searched_part(self, arguments);
  const std::string_view sought = arguments.required(0).text().view();
  const size_t at = kLast ? find_last_text(part.text().view(), sought) : find_text(part.text().view(), sought);
  if (at == std::string_view::npos && kMustFind) throw UsageError("the substring '{:.40}' is not found", sought);
  if (at == std::string_view::npos) return -1;
  const int64_t skipped = arguments.optional(1).is_none() ? 0 : length_of(get_slice(self, 0, arguments.optional(1), 1));
  return skipped + length_of(part.text().slice(0, at));
}

Value count_in_text(Self self, Arguments& arguments) {
  const Value part = searched_part(self, arguments);
  if (arguments.required(0).text().size() == 0) return length_of(part) + 1;
  return split(part.text(), arguments.required(0), -1).size() - 1;
}

template <bool kLast>
Value partition_text(Self self, Arguments& arguments) {
  const Text& separator = arguments.bind({"sep"}).required(0).text();
  Values parts = (kLast ? split_from_right : split)(self.text(), separator, 1);
  if (parts.size() == 2) parts.insert(parts.begin() + 1, separator);
  if (parts.size() == 1) parts.insert(kLast ? parts.begin() : parts.end(), 2, Text());
  return {std::move(parts), SequenceKind::Tuple};
}

/// Whether the string has characters, and all of them have one of the general categories in `kMask`.
template <uint32_t kMask>
Value has_only(Self self, Arguments& arguments) {
  arguments.bind({});
  const std::string_view text = self.text().view();
  for (size_t at = 0; at < text.size(); at = next_character(text, at), spend()) {
    if ((U_GET_GC_MASK(detail::first_character(text.substr(at)).code) & kMask) == 0) return false;
  }
  return !text.empty();
}

template <bool kUpper>
Value has_case(Self self, Arguments& arguments) {
  Arguments none = arguments.bind({});
  return apply_test(kUpper ? "upper" : "lower", self, none);
}

Text title_of_words(const Text& text) {
  return title(text, [](int32_t previous) { return previous < 0 || u_hasBinaryProperty(previous, UCHAR_CASED) == 0; });
}

MethodTable with_missing(MethodTable methods, std::initializer_list<std::string_view> missing) {
  for (const std::string_view name : missing) methods.emplace(name, nullptr);
  return methods;
}

const MethodTable& string_methods() {
  static const MethodTable kMethods =
      with_missing({{"strip", strip_method<Ends::Both>},
                    {"lstrip", strip_method<Ends::Left>},
                    {"rstrip", strip_method<Ends::Right>},
                    {"split", split_method<split>},
                    {"rsplit", split_method<split_from_right>},
                    {"upper", case_method<upper>},
                    {"lower", case_method<lower>},
                    {"capitalize", case_method<capitalize>},
                    {"title", case_method<title_of_words>},
                    {"startswith", has_affix<true>},
                    {"endswith", has_affix<false>},
                    {"removeprefix", remove_affix<true>},
                    {"removesuffix", remove_affix<false>},
                    {"find", find_method_of_text<false, false>},
                    {"rfind", find_method_of_text<true, false>},
                    {"index", find_method_of_text<false, true>},
                    {"rindex", find_method_of_text<true, true>},
                    {"count", count_in_text},
                    {"partition", partition_text<false>},
                    {"rpartition", partition_text<true>},
                    {"isalpha", has_only<U_GC_L_MASK>},
                    {"isalnum", has_only<U_GC_L_MASK | U_GC_N_MASK>},
                    {"isdigit", has_only<U_GC_ND_MASK>},
                    {"isdecimal", has_only<U_GC_ND_MASK>},
                    {"isnumeric", has_only<U_GC_N_MASK>},
                    {"isupper", has_case<true>},
                    {"islower", has_case<false>},
                    {"isspace",
                     [](Self self, Arguments& arguments) -> Value {
                       arguments.bind({});
                       return self.is_true() && skip_space(self.text().view(), 0) == self.text().size();
                     }},
                    {"splitlines",
                     [](Self self, Arguments& arguments) -> Value {
                       return split_lines(self.text(), arguments.bind({"keepends"}).optional(0).is_true());
                     }},
                    {"replace",
                     [](Self self, Arguments& arguments) -> Value {
                       arguments.bind({"old", "new", "count"});
                       return replace(self.text(), arguments.required(0).text().view(), arguments.required(1).text(),
                                      arguments.optional(2, -1).integer());
                     }},
                    {"join",
                     [](Self self, Arguments& arguments) -> Value {
                       return join(items_of(arguments.bind({"iterable"}).required(0)), self.text());
                     }},
                    {"format",
                     [](Self self, Arguments& arguments) -> Value {
                       return brace_format(self.text(), arguments.positional, arguments.named);
                     }}},
                   {"casefold", "center", "encode", "expandtabs", "format_map", "isascii", "isidentifier",
                    "isprintable", "istitle", "ljust", "maketrans", "rjust", "swapcase", "translate", "zfill"});
  return kMethods;
}

template <bool kKeys>
Value view_of(Self self, Arguments& arguments) {
  arguments.bind({});
  Values items;
  for (const auto& [key, value] : self.mapping().entries) items.push_back(kKeys ? key : value);
  return {std::move(items), SequenceKind::View};
}

Value copy_method(Self self, Arguments& arguments) {
  arguments.bind({});
  return self;
}

const MethodTable& dict_methods() {
  static const MethodTable kMethods = {{"keys", view_of<true>},
                                       {"values", view_of<false>},
                                       {"copy", copy_method},
                                       {"fromkeys", nullptr},
                                       {"items",
                                        [](Self self, Arguments& arguments) -> Value {
                                          arguments.bind({});
                                          return {pairs_of(self.mapping()), SequenceKind::View};
                                        }},
                                       {"get", [](Self self, Arguments& arguments) -> Value {
                                          const Value* found = find_entry(
                                              self.mapping().entries, arguments.bind({"key", "default"}).required(0));
                                          return found != nullptr ? *found : arguments.optional(1);
                                        }}};
  return kMethods;
}

const MethodTable& list_methods() {
  static const MethodTable kMethods = {
      {"copy", copy_method},
      {"count",
       [](Self self, Arguments& arguments) -> Value {
         const Value& sought = arguments.bind({"value"}).required(0);
         return std::ranges::count_if(self.if_sequence()->items, [&](Self item) { return equal(item, sought); });
       }},
      {"index", [](Self self, Arguments& arguments) -> Value {
         const Value& sought = arguments.bind({"value"}).required(0);
         const Values& items = self.if_sequence()->items;
         const auto found = std::ranges::find_if(items, [&](Self item) { return equal(item, sought); });
         if (found == items.end()) throw UsageError("index() does not find its value in the list");
         return found - items.begin();
       }}};
  return kMethods;
}

}  // namespace

std::optional<Value> find_method(const Value& receiver, const Value& name) {
  constexpr std::array<std::string_view, 5> kChangesDict = {"clear", "pop", "popitem", "setdefault", "update"};
  const bool is_dict = receiver.if_mapping() != nullptr;
  const bool is_list = receiver.if_sequence() != nullptr && receiver.if_sequence()->has_positions();
  if (!is_dict && !is_list && receiver.if_text() == nullptr) return std::nullopt;
  if (is_dict && std::ranges::count(kChangesDict, name.text().view()) > 0) return name.as_missing_key();
  const MethodTable& methods = is_dict ? dict_methods() : is_list ? list_methods() : string_methods();
  const auto found = methods.find(name.text().view());
  if (found == methods.end()) return std::nullopt;
  return Value(make_counted<BoundMethod>(*found, receiver));
}

}  // namespace braid::jinja
