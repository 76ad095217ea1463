#include "jinja/print.h"

#include <braid/error.h>

#include "jinja/operators.h"
#include "support/unicode.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace braid::jinja {
namespace {

/// fmt finds the shortest digits, and changes to an exponent where Python does.
std::string float_text(double number) {
  const std::string text = std::isnan(number) ? "nan" : fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

/// Copies `text`, with what `escape` gives, unless that is empty, in place of a code point.
template <typename Escape>
Text escaped(const Text& text, const Escape& escape) {
  return text.mapped([&](std::string_view part) {
    std::string result;
    for (size_t at = 0, next = 0; at < part.size(); at = next) {
      next = next_character(part, at);
      const std::string sequence = escape(next == at + 1 ? part[at] : detail::first_character(part.substr(at)).code);
      result += sequence.empty() ? part.substr(at, next - at) : sequence;
    }
    return result;
  });
}

void print_quoted(const Text& text, Text& out) {
  const auto has = [&](char byte) { return text.view().find(byte) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  out += quote;
  out += escaped(text, [&](int32_t code) -> std::string {
    if (code == quote[0] || code == '\\') return {'\\', static_cast<char>(code)};
    if (code == '\n' || code == '\r' || code == '\t') return code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    if (code == ' ' || (U_GET_GC_MASK(code) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0) return "";
    if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
    return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
  out += quote;
}

void print_repr(const Value& value, Text& out) {
  if (const Text* text = value.if_text()) return print_quoted(*text, out);
  if (value.is_undefined()) out += "Undefined";
  print(value, out);
}

void print_sequence(const Sequence& sequence, Text& out) {
  const bool is_tuple = sequence.kind == SequenceKind::Tuple;
  out += is_tuple ? "(" : "[";
  for (const Value& item : sequence.items) {
    if (&item != sequence.items.data()) out += ", ";
    print_repr(item, out);
  }
  out += !is_tuple ? "]" : sequence.items.size() == 1 ? ",)" : ")";
}

const Sequence* if_list_or_tuple(const Value& value) {
  const Sequence* sequence = value.if_sequence();
  return sequence != nullptr && sequence->kind <= SequenceKind::Tuple ? sequence : nullptr;
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value, int depth) {
    if (const Text* text = value.if_text()) return write_string(*text);
    if (const Sequence* sequence = if_list_or_tuple(value))
      return write_all("[", sequence->items, "]", depth, [&](const Value& item) { write(item, depth + 1); });
    if (value.if_mapping() == nullptr) {
      out += scalar(value);
      return;
    }
    Entries entries = value.mapping().entries;
    if (style_.sort_keys) std::ranges::stable_sort(entries, less, &std::pair<Value, Value>::first);
    write_all("{", entries, "}", depth, [&](const std::pair<Value, Value>& entry) {
      write_string(entry.first.if_text() != nullptr ? entry.first.text() : Text(scalar(entry.first)));
      out += style_.key_separator;
      write(entry.second, depth + 1);
    });
  }

  Text out;

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.is_bool()) return value.is_true() ? "true" : "false";
    if (value.is_integer()) return std::to_string(value.integer());
    if (!value.is_float()) value.refuse("a value that JSON can hold");
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return std::isnan(value.number()) ? "NaN" : float_text(value.number());
  }

  void write_string(const Text& text) {
    out += "\"";
    out += escaped(text, [&](int32_t code) -> std::string {
      constexpr std::string_view kShort = "\"\\\n\r\t\b\f";
      if (code >= ' ' && code != '"' && code != '\\' && (code < 0x7F || !style_.ensure_ascii)) return "";
      if (const size_t which = code < 0x80 ? kShort.find(static_cast<char>(code)) : kShort.size();
          which < kShort.size())
        return {'\\', "\"\\nrtbf"[which]};
      if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    });
    out += "\"";
  }

  template <typename Items, typename Write>
  void write_all(std::string_view open, const Items& items, std::string_view close, int depth, const Write& write_one) {
    out += open;
    for (const auto& item : items) {
      if (&item != items.data()) out += style_.item_separator;
      break_line(depth + 1);
      write_one(item);
    }
    if (!items.empty()) break_line(depth);
    out += close;
  }

  void break_line(int depth) {
    if (!style_.indent) return;
    out += "\n";
    for (int level = 0; level < depth; ++level) out += *style_.indent;
  }

  const JsonStyle& style_;
};

void print_conversion(std::string_view conversion, const Value& value, Text& out) {
  int precision = 6;
  const char* last = &conversion.back();
  const bool has_precision = conversion.size() > 2 && conversion.size() < 5 && conversion.front() == '.' &&
                             std::from_chars(conversion.data() + 1, last, precision).ptr == last && precision >= 0;
  if (conversion == "s") return print(value, out);
  if (conversion == "r") return print_repr(value, out);
  if (conversion == "d" || conversion == "i") {
    out += value.is_float() ? fmt::format("{:.0f}", std::trunc(value.number()) + 0.0) : std::to_string(value.integer());
  } else if (conversion == "f" || (has_precision && *last == 'f')) {
    out += fmt::format("{:.{}f}", value.number(), precision);
  } else {
    throw UsageError("the format '%{:.20}' is not supported", conversion);
  }
}

}  // namespace

void print(const Value& value, Text& out) {
  if (const Text* text = value.if_text()) {
    out += *text;
  } else if (value.is_bool() || value.is_none()) {
    out += value.is_none() ? "None" : value.is_true() ? "True" : "False";
  } else if (value.is_number()) {
    out += value.is_float() ? float_text(value.number()) : std::to_string(value.integer());
  } else if (const Sequence* sequence = if_list_or_tuple(value)) {
    print_sequence(*sequence, out);
  } else if (const Mapping* mapping = value.if_mapping()) {
    out += "{";
    for (const auto& entry : mapping->entries) {
      if (&entry != mapping->entries.data()) out += ", ";
      print_repr(entry.first, out);
      print_repr(entry.second, out += ": ");
    }
    out += "}";
  } else if (!value.is_undefined()) {
    throw UsageError("printing a {} is not supported", value.type_name());
  }
}

Text printed(const Value& value) {
  if (const Text* text = value.if_text()) return *text;
  Text out;
  print(value, out);
  return out;
}

Text to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return std::move(writer.out);
}

Text percent_format(const Text& format, const Value& values) {
  const Sequence* tuple = values.if_sequence();
  const Values items = tuple != nullptr && tuple->kind == SequenceKind::Tuple ? tuple->items : Values{values};
  const std::string_view view = format.view();
  Text out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = view.find('%', copied)) != std::string_view::npos;) {
    const size_t last = view.find_first_not_of("0123456789.-+# ", at + 1);
    if (last == std::string_view::npos) throw UsageError("a format ends in '%'");
    out.append(format, copied, at);
    copied = next_character(view, last);
    const std::string_view conversion = view.substr(at + 1, copied - at - 1);
    if (conversion != "%" && used == items.size()) throw UsageError("a format has more fields than values");
    conversion == "%" ? void(out += "%") : print_conversion(conversion, items[used++], out);
  }
  const bool may_be_unused = items.size() == 1 && (values.depth() > 0 || values.is_undefined());
  if (used < items.size() && !may_be_unused) throw UsageError("a format has fewer fields than values");
  return std::move(out.append(format, copied, view.size()));
}

Text brace_format(const Text& format, const Values& positional, const Entries& named) {
  const std::string_view view = format.view();
  Text out;
  size_t next = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = view.find_first_of("{}", copied)) != std::string_view::npos;) {
    const bool is_doubled = at + 1 < view.size() && view[at + 1] == view[at];
    out.append(format, copied, is_doubled ? at + 1 : at);
    const size_t close = is_doubled ? at + 1 : view.find('}', at);
    if (close == std::string_view::npos || close == at) throw UsageError("a format has a single '{}'", view[at]);
    copied = close + 1;
    if (is_doubled) continue;
    const std::string_view field = view.substr(at + 1, close - at - 1);
    size_t index = field.empty() ? next++ : positional.size();
    const bool is_position = std::from_chars(&view[at + 1], &view[close], index).ptr == &view[close];
    const Value* value = is_position && index < positional.size() ? &positional[index] : find_entry(named, Text(field));
    if (value == nullptr)
      throw UsageError("the field '{{{:.20}}}' of a format has no value, or is not supported", field);
    print(*value, out);
  }
  return std::move(out.append(format, copied, view.size()));
}

}  // namespace braid::jinja
