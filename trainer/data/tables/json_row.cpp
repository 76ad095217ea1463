#include "data/tables/json_row.h"

#include "data/tables/readers.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/utf8.h>

#include <algorithm>
#include <cmath>

namespace braid::data {
namespace {

using arrow::Type;

template <typename Derived>
const Derived& as(const arrow::Array& array) {
  return static_cast<const Derived&>(array);
}

void check_range(int64_t begin, int64_t size, int64_t limit) {
  if (begin < 0 || size < 0 || begin > limit - size)
    throw BadRecord("the file is damaged: a value of this row lies outside its column; download or write it again");
}

bool is_utf8(std::string_view text) {
  [[maybe_unused]] static const bool has_tables = (arrow::util::InitializeUTF8(), true);
  return arrow::util::ValidateUTF8(text);
}

template <typename Binary>
std::string_view bytes_between_offsets(const Binary& array, int64_t index) {
  const int64_t begin = array.value_offset(index);
  check_range(begin, 0, array.value_offset(index + 1));
  check_range(0, array.value_offset(index + 1), array.value_data() ? array.value_data()->size() : 0);
  return array.GetView(index);
}

std::string_view bytes_of_view(const arrow::BinaryViewArray& array, int64_t index) {
  const auto& view = array.raw_values()[index];
  check_range(0, view.size(), INT32_MAX);
  if (!view.is_inline()) {
    const arrow::BufferVector& buffers = array.data()->buffers;
    check_range(view.ref.buffer_index, 1, std::ssize(buffers) - 2);
    check_range(view.ref.offset, view.size(), buffers[view.ref.buffer_index + 2]->size());
  }
  return array.GetView(index);
}

/// Nothing unless the array holds strings or bytes.
std::optional<std::string_view> bytes_at(const arrow::Array& array, int64_t index) {
  const Type::type type = array.type_id();
  if (arrow::is_binary_like(type)) return bytes_between_offsets(as<arrow::BinaryArray>(array), index);
  if (arrow::is_large_binary_like(type)) return bytes_between_offsets(as<arrow::LargeBinaryArray>(array), index);
  if (arrow::is_binary_view_like(type)) return bytes_of_view(as<arrow::BinaryViewArray>(array), index);
  return std::nullopt;
}

/// Whether the array is of a layout that no writer of text uses, and whose nulls cannot be looked up safely.
bool is_opaque(const arrow::Array& array) {
  return arrow::is_union(array.type_id()) || array.type_id() == Type::RUN_END_ENCODED ||
         (array.type_id() == Type::EXTENSION && is_opaque(*as<arrow::ExtensionArray>(array).storage()));
}

/// Replaces the comma after the last element, if there is one.
void close_with(char bracket, std::string& json) {
  if (json.back() == ',') json.pop_back();
  json += bracket;
}

void append_struct(const arrow::StructArray& array, int64_t index, std::string& json) {
  json += '{';
  for (int i = 0; i < array.num_fields(); ++i) {
    const arrow::Array& field = *array.field(i);
    if (!is_opaque(field) && field.IsNull(index)) continue;
    append_json_string(array.struct_type()->field(i)->name(), json);
    json += ':';
    append_json(field, index, json);
    json += ',';
  }
  close_with('}', json);
}

template <typename List>
std::pair<int64_t, int64_t> range_of(const List& list, int64_t index) {
  const int64_t begin = list.value_offset(index);
  check_range(begin, list.value_length(index), list.values()->length());
  return {begin, begin + list.value_length(index)};
}

template <typename List>
void append_list(const List& list, int64_t index, std::string& json) {
  json += '[';
  for (auto [at, end] = range_of(list, index); at < end; ++at) {
    append_json(*list.values(), at, json);
    json += ',';
  }
  close_with(']', json);
}

void append_map(const arrow::MapArray& map, int64_t index, std::string& json) {
  const auto& entries = as<arrow::StructArray>(*map.values());
  json += '{';
  for (auto [at, end] = range_of(map, index); at < end; ++at) {
    std::string key;
    append_json(*entries.field(0), at, key);
    if (key.starts_with('"')) json += key;
    if (!key.starts_with('"')) append_json_string(key, json);
    json += ':';
    append_json(*entries.field(1), at, json);
    json += ',';
  }
  close_with('}', json);
}

// As Python writes it, so that 2.0 stays a float.
template <typename Float>
void append_float(Float value, std::string& json) {
  if (!std::isfinite(value)) {
    json += std::isnan(value) ? "null" : "Infinity";
    return;
  }
  const std::string text = fmt::to_string(value);
  json += text;
  if (text.find_first_of(".e") == std::string::npos) json += ".0";
}

void append_extension(const arrow::ExtensionArray& array, int64_t index, std::string& json) {
  const bool is_json = array.extension_type()->extension_name() == "arrow.json";
  const std::optional<std::string_view> text = is_json ? bytes_at(*array.storage(), index) : std::nullopt;
  if (!text) return append_json(*array.storage(), index, json);
  json += *text;
}

void append_from_dictionary(const arrow::DictionaryArray& array, int64_t index, std::string& json) {
  check_range(array.GetValueIndex(index), 1, array.dictionary()->length());
  append_json(*array.dictionary(), array.GetValueIndex(index), json);
}

void append_scalar(const arrow::Array& array, int64_t index, std::string& json) {
  const Type::type type = array.type_id();
  const std::optional<std::string_view> bytes = bytes_at(array, index);
  if (bytes && (arrow::is_string(type) || type == Type::STRING_VIEW || is_utf8(*bytes))) {
    append_json_string(*bytes, json);
  } else if (arrow::is_integer(type) || arrow::is_decimal(type) || type == Type::BOOL) {
    json += require(array.GetScalar(index))->ToString();
  } else if (arrow::is_temporal(type)) {
    append_json_string(require(array.GetScalar(index))->ToString(), json);
  } else {
    json += fmt::format(R"({{"type":"{}"}})", array.type()->name());
  }
}

}  // namespace

RowLayout::RowLayout(const std::vector<std::string>& columns, const std::vector<std::string>& wanted) {
  constexpr int kMostOthers = 24;
  const auto key_of = [](std::string_view name, bool is_first) {
    std::string key = is_first ? "" : ",";
    append_json_string(name, key);
    return key + ':';
  };
  for (int column = 0; column < std::ssize(columns); ++column) {
    if (std::ranges::count(wanted, columns[column]) == 0) continue;
    keys_.push_back(key_of(columns[column], keys_.empty()));
    indices_.push_back(column);
  }
  for (int others = 0; const std::string& name : columns) {
    if (!name.empty() && std::ranges::count(wanted, name) == 0 && is_utf8(name) && others++ < kMostOthers)
      end_ += key_of(name, keys_.empty() && end_.empty()) + '0';
  }
  end_ += '}';
}

void append_json_string(std::string_view text, std::string& json) {
  const auto needs_escape = [](char byte) { return static_cast<uint8_t>(byte) < ' ' || byte == '"' || byte == '\\'; };
  json += '"';
  while (true) {
    const size_t plain = std::ranges::find_if(text, needs_escape) - text.begin();
    json += text.substr(0, plain);
    if (plain == text.size()) break;
    constexpr std::string_view kDigits = "0123456789abcdef";
    json.append("\\u00").append({kDigits[text[plain] / 16], kDigits[text[plain] % 16]});
    text.remove_prefix(plain + 1);
  }
  json += '"';
}

void append_json(const arrow::Array& array, int64_t index, std::string& json) {
  if (is_opaque(array)) return append_scalar(array, index, json);
  switch (array.IsNull(index) ? Type::NA : array.type_id()) {
    case Type::NA:
      json += "null";
      return;
    case Type::STRUCT:
      return append_struct(as<arrow::StructArray>(array), index, json);
    case Type::LIST:
      return append_list(as<arrow::ListArray>(array), index, json);
    case Type::LARGE_LIST:
      return append_list(as<arrow::LargeListArray>(array), index, json);
    case Type::LIST_VIEW:
      return append_list(as<arrow::ListViewArray>(array), index, json);
    case Type::LARGE_LIST_VIEW:
      return append_list(as<arrow::LargeListViewArray>(array), index, json);
    case Type::FIXED_SIZE_LIST:
      return append_list(as<arrow::FixedSizeListArray>(array), index, json);
    case Type::MAP:
      return append_map(as<arrow::MapArray>(array), index, json);
    case Type::DICTIONARY:
      return append_from_dictionary(as<arrow::DictionaryArray>(array), index, json);
    case Type::EXTENSION:
      return append_extension(as<arrow::ExtensionArray>(array), index, json);
    case Type::DOUBLE:
      return append_float(as<arrow::DoubleArray>(array).Value(index), json);
    case Type::FLOAT:
      return append_float(as<arrow::FloatArray>(array).Value(index), json);
    case Type::HALF_FLOAT:
      return append_float(arrow::util::Float16::FromBits(as<arrow::HalfFloatArray>(array).Value(index)).ToFloat(),
                          json);
    default:
      return append_scalar(array, index, json);
  }
}

}  // namespace braid::data
