#pragma once

// Python's operators, and Jinja's look-ups. Integers have 64 bits, and overflow is an error.

#include "jinja/value.h"

namespace braid::jinja {

using BinaryOperator = Value (*)(const Value& left, const Value& right);

/// The operator with a symbol such as "+", "~", "<=", "in" or "not in". Null for any other text.
BinaryOperator find_operator(std::string_view symbol);

bool less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);
Value add(const Value& left, const Value& right);
Value negate(const Value& value);
int64_t length_of(const Value& value);

/// `value.name` prefers an attribute to an item, and `value[key]` an item to an attribute.
Value get_attribute(const Value& value, const Value& name);
Value get_item(const Value& value, const Value& key);
/// Each bound is an integer or None.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace braid::jinja
