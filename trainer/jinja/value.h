#pragma once

// The values of a template, which behave as Python's do. All but namespaces, loops and generators are immutable.

#include "jinja/text.h"

#include <nlohmann/json_fwd.hpp>

#include <concepts>
#include <optional>
#include <variant>

namespace braid::jinja {

class Value;
class Object;
struct Sequence;
struct Mapping;
class Arguments;

using Values = Vector<Value>;
using Entries = Vector<std::pair<Value, Value>>;

/// What a missing variable, attribute or item gives. It prints as nothing, and most other uses are errors.
struct Undefined {
  std::shared_ptr<const Text> name;
};
struct None {};

/// What `namespace()` makes. The rendering owns it, so a namespace that holds itself does not leak.
struct Namespace {
  Entries entries;
};

enum class SequenceKind : uint8_t { List, Tuple, Range, View, Generator };

// NOLINTBEGIN(google-explicit-constructor): operators and filters return these types as values
class Value {
 public:
  Value() = default;
  Value(Undefined undefined) : held_(std::move(undefined)) {}
  Value(None none) : held_(none) {}
  template <std::integral T>
  Value(T number) : held_(static_cast<std::conditional_t<std::same_as<T, bool>, bool, int64_t>>(number)) {}
  Value(double number) : held_(number) {}
  Value(Text text) : held_(std::shared_ptr<const Text>(make_counted<Text>(std::move(text)))) {}
  Value(Values items, SequenceKind kind = SequenceKind::List);
  /// The keys must differ.
  Value(Entries entries);
  Value(Namespace* space) : held_(space) {}
  Value(std::shared_ptr<Object> object);
  // NOLINTEND(google-explicit-constructor)

  /// Each string, keys included, gets `tag` if there is one. Throws a UsageError for deep nesting, or if a string is
  /// not UTF-8.
  static Value from_json(const nlohmann::ordered_json& json, std::optional<int32_t> tag = {});

  bool is_undefined() const { return std::holds_alternative<Undefined>(held_); }
  bool is_none() const { return std::holds_alternative<None>(held_); }
  bool is_bool() const { return std::holds_alternative<bool>(held_); }
  bool is_float() const { return std::holds_alternative<double>(held_); }
  /// As in Python, a bool is an integer.
  bool is_integer() const { return is_bool() || std::holds_alternative<int64_t>(held_); }
  bool is_number() const { return is_integer() || is_float(); }

  /// Each is null if the value has another type.
  const Text* if_text() const { return pointer<const Text>(); }
  const Sequence* if_sequence() const { return pointer<const Sequence>(); }
  const Mapping* if_mapping() const { return pointer<const Mapping>(); }
  Object* if_object() const { return pointer<Object>(); }
  Namespace* if_namespace() const;

  /// Each throws a UsageError if the value has another type.
  int64_t integer() const;
  double number() const;
  const Text& text() const;
  const Mapping& mapping() const;

  bool is_true() const;
  /// Python's name for the type.
  std::string_view type_name() const;
  /// Throws the UsageError for a value that stands where `expected`, such as "a string", should.
  [[noreturn]] void refuse(std::string_view expected) const;
  /// Throws a UsageError that names what is missing, if the value is undefined.
  const Value& defined() const;
  /// The undefined value that a look-up of this key gives.
  Value as_missing_key() const;

  /// How many containers lie within each other here. Printing, comparing and destroying recurse that deep.
  int depth() const;

 private:
  template <typename T>
  T* pointer() const {
    const auto* held = std::get_if<std::shared_ptr<T>>(&held_);
    return held != nullptr ? held->get() : nullptr;
  }

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<const Text>, std::shared_ptr<const Sequence>,
               std::shared_ptr<const Mapping>, Namespace*, std::shared_ptr<Object>>
      held_;
};

struct Sequence {
  Values items;
  SequenceKind kind = SequenceKind::List;
  int depth = 0;
  mutable size_t consumed = 0;  ///< How many of a generator's items have been taken.

  /// Whether Python can index it.
  bool has_positions() const { return kind != SequenceKind::View && kind != SequenceKind::Generator; }
};

struct Mapping {
  Entries entries;
  int depth = 0;
};

/// A function, a macro, a method with its receiver, or the `loop` of a for statement.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value call(Arguments& arguments);
  virtual Value attribute(const Value& name) { return name.as_missing_key(); }
  virtual int depth() const { return 0; }
};

inline Value string_value(std::string_view text) { return Text(text); }

/// Null if `entries` lack the key.
const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, const Value& key, Value value);

/// Python's `==`.
bool equal(const Value& left, const Value& right);

/// A sequence of what a for statement over `value` visits. It uses a generator up.
Value iterated(const Value& value);
/// A copy of the items of `iterated`.
Values items_of(const Value& value);

}  // namespace braid::jinja
