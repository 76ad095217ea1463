#include "jinja/value.h"

#include <braid/error.h>

#include "jinja/strings.h"

#include <nlohmann/json.hpp>

#include <algorithm>

namespace braid::jinja {
namespace {

constexpr int kDeepestValue = 128;

int checked_depth(int depth) {
  if (depth > kDeepestValue) throw UsageError("a value is nested more than {} levels deep", kDeepestValue);
  return depth;
}

Value converted(const nlohmann::ordered_json& json, std::optional<int32_t> tag, int depth) {
  checked_depth(depth);
  const auto text = [tag](std::string_view bytes) {
    if (!is_utf8(bytes)) throw UsageError("a string is not UTF-8");
    return tag ? Text(bytes, *tag) : Text(bytes);
  };
  if (json.is_string()) return text(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<int64_t>() < 0)) return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    Values items;
    for (const nlohmann::ordered_json& item : json) items.push_back(converted(item, tag, depth + 1));
    return items;
  }
  if (!json.is_object()) return None();
  Entries entries;
  for (const auto& item : json.items()) entries.emplace_back(text(item.key()), converted(item.value(), tag, depth + 1));
  return entries;
}

bool equal_mappings(const Entries& left, const Entries& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = find_entry(right, entry.first);
           return other != nullptr && equal(entry.second, *other);
         });
}

}  // namespace

Value::Value(Values items, SequenceKind kind) {
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth());
  held_ = std::shared_ptr<const Sequence>(
      make_counted<Sequence>(Sequence{std::move(items), kind, checked_depth(depth + 1)}));
}

Value::Value(Entries entries) {
  int depth = 0;
  for (const auto& [key, value] : entries) depth = std::max({depth, key.depth(), value.depth()});
  held_ = std::shared_ptr<const Mapping>(make_counted<Mapping>(Mapping{std::move(entries), checked_depth(depth + 1)}));
}

Value::Value(std::shared_ptr<Object> object) : held_(std::move(object)) { checked_depth(depth()); }

Value Value::from_json(const nlohmann::ordered_json& json, std::optional<int32_t> tag) {
  return converted(json, tag, 0);
}

Namespace* Value::if_namespace() const {
  return std::holds_alternative<Namespace*>(held_) ? std::get<Namespace*>(held_) : nullptr;
}

int64_t Value::integer() const {
  if (!is_integer()) refuse("an integer");
  return is_bool() ? static_cast<int64_t>(std::get<bool>(held_)) : std::get<int64_t>(held_);
}

double Value::number() const {
  if (!is_number()) refuse("a number");
  return is_float() ? std::get<double>(held_) : static_cast<double>(integer());
}

const Text& Value::text() const {
  if (if_text() == nullptr) refuse("a string");
  return *if_text();
}

const Mapping& Value::mapping() const {
  if (if_mapping() == nullptr) refuse("a dict");
  return *if_mapping();
}

bool Value::is_true() const {
  if (is_number()) return number() != 0;
  if (const Text* text = if_text()) return text->size() > 0;
  if (const Sequence* sequence = if_sequence())
    return sequence->kind == SequenceKind::Generator || !sequence->items.empty();
  if (const Mapping* mapping = if_mapping()) return !mapping->entries.empty();
  return !is_undefined() && !is_none();
}

std::string_view Value::type_name() const {
  constexpr std::array kTypes = {"Undefined", "None", "bool", "int",       "float",
                                 "str",       "",     "dict", "Namespace", "function"};
  constexpr std::array kSequences = {"list", "tuple", "range", "dict view", "generator"};
  const Sequence* sequence = if_sequence();
  return sequence != nullptr ? kSequences.at(static_cast<size_t>(sequence->kind)) : kTypes.at(held_.index());
}

void Value::refuse(std::string_view expected) const {
  throw UsageError("expected {}, but got {}", expected, defined().type_name());
}

const Value& Value::defined() const {
  const auto* undefined = std::get_if<Undefined>(&held_);
  if (undefined == nullptr) return *this;
  if (!undefined->name) throw UsageError("a value is undefined");
  throw UsageError("'{:.80}' is undefined", undefined->name->view());
}

Value Value::as_missing_key() const {
  const auto* text = std::get_if<std::shared_ptr<const Text>>(&held_);
  return Undefined{text != nullptr ? *text : nullptr};
}

int Value::depth() const {
  if (const Sequence* sequence = if_sequence()) return sequence->depth;
  if (const Mapping* mapping = if_mapping()) return mapping->depth;
  return if_object() != nullptr ? if_object()->depth() : 0;
}

Value Object::call(Arguments&) { throw UsageError("a recursive loop is not supported"); }

const Value* find_entry(const Entries& entries, const Value& key) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  return found == entries.end() ? nullptr : &found->second;
}

void set_entry(Entries& entries, const Value& key, Value value) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  if (found == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

bool equal(const Value& left, const Value& right) {
  spend();
  if (const Text *one = left.if_text(), *other = right.if_text(); one != nullptr && other != nullptr) {
    if (one->size() != other->size()) return false;
    spend(one->size() / kBytesPerStep);
    return one->view() == other->view();
  }
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (const Sequence *one = left.if_sequence(), *other = right.if_sequence(); one != nullptr && other != nullptr)
    return one == other || (one->kind == other->kind && std::ranges::equal(one->items, other->items, equal));
  if (const Mapping *one = left.if_mapping(), *other = right.if_mapping(); one != nullptr && other != nullptr)
    return one == other || equal_mappings(one->entries, other->entries);
  if (left.if_namespace() != nullptr) return left.if_namespace() == right.if_namespace();
  if (left.if_object() != nullptr) return left.if_object() == right.if_object();
  return (left.is_none() && right.is_none()) || (left.is_undefined() && right.is_undefined());
}

Value iterated(const Value& value) {
  const Sequence* sequence = value.if_sequence();
  return sequence != nullptr && sequence->kind != SequenceKind::Generator ? value : Value(items_of(value));
}

Values items_of(const Value& value) {
  Values items;
  if (const Sequence* sequence = value.if_sequence()) {
    items.assign(sequence->items.begin() + static_cast<ptrdiff_t>(sequence->consumed), sequence->items.end());
    if (sequence->kind == SequenceKind::Generator) sequence->consumed = sequence->items.size();
  } else if (const Mapping* mapping = value.if_mapping()) {
    for (const auto& entry : mapping->entries) items.push_back(entry.first);
  } else if (const Text* text = value.if_text()) {
    for (size_t at = 0; at < text->size(); at = next_character(text->view(), at))
      items.emplace_back(text->slice(at, next_character(text->view(), at)));
  } else if (!value.is_undefined()) {
    value.refuse("a list, a dict or a string");
  }
  return items;
}

}  // namespace braid::jinja
