#include "jinja/operators.h"

#include <braid/error.h>

#include "jinja/builtins.h"
#include "jinja/print.h"
#include "jinja/strings.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace braid::jinja {
namespace {

[[noreturn]] void refuse_operands(std::string_view symbol, const Value& left, const Value& right) {
  throw UsageError("'{}' does not apply to {} and {}", symbol, left.defined().type_name(), right.defined().type_name());
}

/// Whether both operands are integers. Throws unless both are numbers.
bool are_integers(std::string_view symbol, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) refuse_operands(symbol, left, right);
  return left.is_integer() && right.is_integer();
}

void refuse_overflow(bool has_overflown) {
  if (has_overflown) throw UsageError("integers beyond 64 bits are not supported");
}

bool are_alike_sequences(const Value& left, const Value& right) {
  const Sequence* one = left.if_sequence();
  const Sequence* other = right.if_sequence();
  return one != nullptr && other != nullptr && one->kind == other->kind && one->kind <= SequenceKind::Tuple;
}

Value subtract(const Value& left, const Value& right) {
  if (!are_integers("-", left, right)) return left.number() - right.number();
  int64_t result = 0;
  refuse_overflow(__builtin_sub_overflow(left.integer(), right.integer(), &result));
  return result;
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_integer() && !right.is_number()) {
    const Sequence* sequence = right.if_sequence();
    if (right.if_text() == nullptr && !are_alike_sequences(right, right)) refuse_operands("*", left, right);
    Text text;
    Values items;
    for (int64_t done = 0; done < left.integer() && right.is_true(); ++done) {
      if (sequence == nullptr) text += right.text();
      if (sequence != nullptr) items.insert(items.end(), sequence->items.begin(), sequence->items.end());
    }
    return sequence != nullptr ? Value(std::move(items), sequence->kind) : Value(std::move(text));
  }
  if (right.is_integer() && !left.is_number()) return multiply(right, left);
  if (!are_integers("*", left, right)) return left.number() * right.number();
  int64_t result = 0;
  refuse_overflow(__builtin_mul_overflow(left.integer(), right.integer(), &result));
  return result;
}

bool divides_integers(std::string_view symbol, const Value& left, const Value& right) {
  const bool integers = are_integers(symbol, left, right);
  if (!right.is_true()) throw UsageError("division by zero");
  return integers;
}

Value divide(const Value& left, const Value& right) {
  divides_integers("/", left, right);
  return left.number() / right.number();
}

/// The result has the sign of the divisor.
Value modulo(const Value& left, const Value& right) {
  if (const Text* format = left.if_text()) return percent_format(*format, right);
  if (divides_integers("%", left, right)) {
    const int64_t rest = right.integer() == -1 ? 0 : left.integer() % right.integer();
    return rest != 0 && (rest < 0) != (right.integer() < 0) ? rest + right.integer() : rest;
  }
  const double rest = std::fmod(left.number(), right.number());
  if (rest == 0) return std::copysign(0.0, right.number());
  return (rest < 0) != (right.number() < 0) ? rest + right.number() : rest;
}

Value floor_divide(const Value& left, const Value& right) {
  if (!divides_integers("//", left, right)) {
    const double quotient = std::round((left.number() - modulo(left, right).number()) / right.number());
    return std::copysign(quotient, left.number() / right.number());
  }
  if (right.integer() == -1) return negate(left);
  const bool rounds_up = left.integer() % right.integer() != 0 && (left.integer() < 0) != (right.integer() < 0);
  return (left.integer() / right.integer()) - (rounds_up ? 1 : 0);
}

Value power(const Value& left, const Value& right) {
  if (!are_integers("**", left, right) || right.integer() < 0) {
    const double result = std::pow(left.number(), right.number());
    if (!std::isfinite(result)) throw UsageError("a power is not a finite number");
    return result;
  }
  Value result = 1;
  for (int64_t done = 0; done < right.integer(); ++done, spend()) result = multiply(result, left);
  return result;
}

Value concatenate(const Value& left, const Value& right) {
  Text result;
  print(left, result);
  print(right, result);
  return result;
}

/// Null if `value` has no such item.
std::optional<Value> own_item(const Value& value, const Value& key) {
  if (const Mapping* mapping = value.if_mapping()) {
    const Value* found = find_entry(mapping->entries, key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  const Sequence* sequence = value.if_sequence();
  const Text* text = value.if_text();
  if (!key.is_integer() || (text == nullptr && (sequence == nullptr || !sequence->has_positions())))
    return std::nullopt;
  const int64_t length = length_of(value);
  const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return std::nullopt;
  if (sequence != nullptr) return sequence->items[index];
  const size_t begin = text->offset_of(index);
  return text->slice(begin, next_character(text->view(), begin));
}

std::optional<Value> own_attribute(const Value& value, const Value& name) {
  if (const Namespace* space = value.if_namespace()) {
    const Value* found = find_entry(space->entries, name);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  if (Object* object = value.if_object()) return object->attribute(name);
  return find_method(value, name);
}

}  // namespace

BinaryOperator find_operator(std::string_view symbol) {
  using In = const Value&;
  static const std::map<std::string_view, BinaryOperator> kOperators = {
      {"+", add},
      {"-", subtract},
      {"*", multiply},
      {"/", divide},
      {"//", floor_divide},
      {"%", modulo},
      {"**", power},
      {"~", concatenate},
      {"==", [](In left, In right) -> Value { return equal(left, right); }},
      {"!=", [](In left, In right) -> Value { return !equal(left, right); }},
      {"<", [](In left, In right) -> Value { return less(left, right); }},
      {">", [](In left, In right) -> Value { return less(right, left); }},
      {"<=", [](In left, In right) -> Value { return less(left, right) || equal(left, right); }},
      {">=", [](In left, In right) -> Value { return less(right, left) || equal(left, right); }},
      {"in", [](In left, In right) -> Value { return contains(right, left); }},
      {"not in", [](In left, In right) -> Value { return !contains(right, left); }}};
  const auto found = kOperators.find(symbol);
  return found == kOperators.end() ? nullptr : found->second;
}

bool less(const Value& left, const Value& right) {
  spend();
  if (left.if_text() != nullptr && right.if_text() != nullptr) {
    spend_on_bytes(std::min(left.text().size(), right.text().size()));
    return left.text().view() < right.text().view();
  }
  if (are_alike_sequences(left, right)) {
    const Values& ones = left.if_sequence()->items;
    const Values& others = right.if_sequence()->items;
    const auto [one, other] = std::ranges::mismatch(ones, others, equal);
    return other != others.end() && (one == ones.end() || less(*one, *other));
  }
  return are_integers("<", left, right) ? left.integer() < right.integer() : left.number() < right.number();
}

bool contains(const Value& container, const Value& item) {
  if (const Text* text = container.if_text()) return find_text(text->view(), item.text().view()) <= text->size();
  if (const Mapping* mapping = container.if_mapping()) return find_entry(mapping->entries, item) != nullptr;
  const Value all = iterated(container);
  return std::ranges::any_of(all.if_sequence()->items, [&](const Value& other) { return equal(item, other); });
}

Value add(const Value& left, const Value& right) {
  if (const Text *one = left.if_text(), *other = right.if_text(); one != nullptr && other != nullptr) {
    if (one->is_markup || other->is_markup) return std::move(escape_html(*one) += escape_html(*other));
    return concatenate(left, right);
  }
  if (are_alike_sequences(left, right)) {
    Values items = left.if_sequence()->items;
    items.insert(items.end(), right.if_sequence()->items.begin(), right.if_sequence()->items.end());
    return {std::move(items), left.if_sequence()->kind};
  }
  if (!are_integers("+", left, right)) return left.number() + right.number();
  int64_t result = 0;
  refuse_overflow(__builtin_add_overflow(left.integer(), right.integer(), &result));
  return result;
}

Value negate(const Value& value) { return value.is_float() ? Value(-value.number()) : subtract(0, value.integer()); }

int64_t length_of(const Value& value) {
  if (const Text* text = value.if_text()) return static_cast<int64_t>(text->length());
  if (const Mapping* mapping = value.if_mapping()) return std::ssize(mapping->entries);
  if (value.is_undefined()) return 0;
  const Sequence* sequence = value.if_sequence();
  if (sequence == nullptr || sequence->kind == SequenceKind::Generator) value.refuse("a value with a length");
  return std::ssize(sequence->items);
}

Value get_attribute(const Value& value, const Value& name) {
  std::optional<Value> found = own_attribute(value.defined(), name);
  if (!found) found = own_item(value, name);
  return found ? std::move(*found) : name.as_missing_key();
}

Value get_item(const Value& value, const Value& key) {
  std::optional<Value> found = own_item(value.defined(), key);
  if (!found && key.if_text() != nullptr) found = own_attribute(value, key);
  return found ? std::move(*found) : key.as_missing_key();
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const Sequence* sequence = value.if_sequence();
  const Text* text = value.if_text();
  if (text == nullptr && (sequence == nullptr || !sequence->has_positions()))
    value.refuse("a list or a string to slice");
  const int64_t length = length_of(value);
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) throw UsageError("the step of a slice is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = length + lowest;
  const auto position = [&](const Value& bound, int64_t otherwise) {
    if (bound.is_none()) return otherwise;
    return std::clamp(bound.integer() < 0 ? bound.integer() + length : bound.integer(), lowest, highest);
  };
  const int64_t first = position(start, stride > 0 ? lowest : highest);
  const int64_t end = position(stop, stride > 0 ? highest : lowest);
  if (text != nullptr && stride == 1) return text->slice(text->offset_of(first), text->offset_of(std::max(first, end)));

  const Value all = iterated(value);
  const Values& items = all.if_sequence()->items;
  Values taken;
  for (int64_t at = first; (stride > 0 ? at < end : at > end) && at < std::ssize(items); at += stride)
    taken.push_back(items[at]);
  return text != nullptr ? Value(join(taken, {})) : Value(std::move(taken), sequence->kind);
}

}  // namespace braid::jinja
