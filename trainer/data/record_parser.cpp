#include "data/record_parser.h"

#include <braid/error.h>

#include "chat/chat.h"
#include "data/json_text.h"

#include <fmt/ranges.h>

#include <simdjson.h>

#include <algorithm>

namespace braid::data {
namespace {

using Element = simdjson::dom::element;
using Object = simdjson::dom::object;
using OrderedJson = nlohmann::ordered_json;

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_chat_field(std::string_view name) { return std::ranges::find(chat::kFields, name) != chat::kFields.end(); }

bool is_empty_string(Element value) { return value.is_string() && value.get_string().value_unsafe().empty(); }

/// Whether `value` is a list, or a string that may hold one as JSON.
bool may_be_list(Element value) {
  if (!value.is_string()) return value.is_array();
  const std::string_view text = value.get_string().value_unsafe();
  const size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && text[first] == '[';
}

OrderedJson converted(Element value) {
  return value.is_string() ? OrderedJson(value.get_string().value_unsafe())
                           : OrderedJson::parse(simdjson::minify(value));
}

}  // namespace

struct RecordParser::State {
  /// The fields that a record is read from.
  enum class Source : uint8_t { Text, Pair, Chat };

  std::optional<Object> parse(std::string_view json) {
    Object object;
    const simdjson::error_code error = parser.parse(json.data(), json.size()).get(object);
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    return error == simdjson::SUCCESS ? std::optional(object) : std::nullopt;
  }

  std::optional<Element> find(Object record, std::string_view name) const {
    Element value;
    if (record.at_key(name).get(value) != simdjson::SUCCESS) return std::nullopt;
    return value.is_null() && rules == Rules::Current ? std::nullopt : std::optional(value);
  }

  static std::string_view string_field(Object record, const std::string& name) {
    const Element value = record.at_key(name).value();
    if (value.is_string()) return value.get_string().value_unsafe();
    throw UsageError("the field '{}' must be a string, but is {:.40}", name, simdjson::minify(value));
  }

  // A field that is there and null is the likelier cause.
  [[noreturn]] void refuse_fields(Object record, std::string_view needed) const {
    std::vector<std::string_view> names;
    for (const auto field : record) {
      const bool is_needed = is_among(field.key, {fields.text, fields.prompt, fields.completion, "messages",
                                                  "conversations", "instruction", "output"});
      if (is_needed && field.value.is_null())
        throw UsageError("the field '{}' must have a value, but is null; remove the record, or fill it in", field.key);
      if (names.size() < kMostFieldsNamed) names.push_back(field.key);
    }
    throw UsageError(
        "a record needs {}, but this has [{}]; name a field of text or of messages as data.text_field (--text-field), "
        "or a prompt and its completion as data.prompt_field and data.completion_field (--prompt-field, "
        "--completion-field)",
        needed, fmt::join(names, ", "));
  }

  /// The record's fields for a chat, or null if it is none. An empty cell is the only null that a CSV file has.
  /// In a record that `has_text`, a field of another type than a chat's is that text's metadata.
  OrderedJson chat_of(Object record, Source source, bool has_text = false) const {
    OrderedJson chat = OrderedJson::object();
    for (const auto field : record) {
      if (!is_chat_field(field.key) || is_among(field.key, {"prompt", "completion"})) continue;
      const bool is_alpaca = is_among(field.key, {"instruction", "output"});
      const bool is_list = is_among(field.key, {"messages", "conversations"});
      if (source != Source::Chat && (is_alpaca || is_list)) continue;
      if (has_text && ((is_alpaca && !field.value.is_string()) || (is_list && !may_be_list(field.value)))) continue;
      if (is_alpaca || !is_empty_string(field.value)) chat[std::string(field.key)] = converted(field.value);
    }
    if (source == Source::Pair) {
      chat["prompt"] = converted(*find(record, fields.prompt));
      chat["completion"] = converted(*find(record, fields.completion));
      if (renders_pairs && !chat::is_chat(chat))
        chat["prompt"] = OrderedJson::array({{{"role", "user"}, {"content", string_field(record, fields.prompt)}}});
    } else if (source == Source::Text) {
      OrderedJson messages = converted(*find(record, fields.text));
      if (!chat::is_chat({{"prompt", messages}, {"completion", messages}})) return nullptr;
      chat["messages"] = std::move(messages);
    }
    const auto has = [&](const char* name) { return chat.contains(name) && !chat[name].is_null(); };
    if (source != Source::Chat || has("messages") || has("conversations")) {
      for (const char* of_alpaca : {"instruction", "input", "output", "history"}) chat.erase(of_alpaca);
    }
    return chat::is_chat(chat) ? std::move(chat) : nullptr;
  }

  Source choose(Object record, OrderedJson& chat) const {
    const std::optional<Element> text = find(record, fields.text);
    if (sets_text && text) return Source::Text;
    const std::optional<Element> prompt = find(record, fields.prompt);
    const std::optional<Element> completion = find(record, fields.completion);
    const bool has_pair = prompt && completion;
    if (has_pair && (rules == Rules::Original || !is_empty_string(*prompt) || !is_empty_string(*completion)))
      return Source::Pair;
    if (rules == Rules::Current) {
      if (!has_pair && ((sets_prompt && prompt) || (sets_completion && completion)))
        refuse_fields(record, fmt::format("both '{}' and '{}'", fields.prompt, fields.completion));
      const bool has_text = text && !is_empty_string(*text);
      if (has_chat_template || !has_text) chat = chat_of(record, Source::Chat, has_text);
      if (!chat.is_null()) return Source::Chat;
    }
    if (text) return Source::Text;
    if (has_pair) return Source::Pair;
    refuse_fields(record, fmt::format("the field '{}', or '{}' and '{}', or a chat's 'messages', 'conversations', or "
                                      "'instruction' and 'output'",
                                      fields.text, fields.prompt, fields.completion));
  }

  std::pair<Record, Source> pick(Object record, bool holds_only_strings) const {
    Record picked{RecordKind::Chat};
    const Source source = choose(record, picked.chat);
    // A document that is a chat's JSON, as some in a corpus of code are, stays text.
    const auto may_be_chat = [&](const std::string& name) {
      const Element value = *find(record, name);
      const bool decodes = has_chat_template && (holds_only_strings || is_chat_field(name));
      return rules == Rules::Current && (value.is_array() || (decodes && may_be_list(value)));
    };
    const bool is_asked_for =
        source == Source::Pair && renders_pairs &&
        !(is_empty_string(*find(record, fields.prompt)) && is_empty_string(*find(record, fields.completion)));
    if (is_asked_for || (source == Source::Text && may_be_chat(fields.text)) ||
        (source == Source::Pair && (may_be_chat(fields.prompt) || may_be_chat(fields.completion)))) {
      picked.chat = chat_of(record, source);
    }
    if (picked.chat.is_null()) {
      picked.kind = source == Source::Pair ? RecordKind::Pair : RecordKind::Text;
      if (source == Source::Pair) picked.prompt = string_field(record, fields.prompt);
      picked.text = string_field(record, source == Source::Pair ? fields.completion : fields.text);
    }
    return {std::move(picked), source};
  }

  void count(Object record, const Record& picked, Source source) {
    ++(source == Source::Text ? use.texts : source == Source::Pair ? use.pairs : use.chats);
    used.clear();
    for (const auto field : record) {
      const bool is_used = (source == Source::Text && field.key == fields.text) ||
                           (source == Source::Pair && is_among(field.key, {fields.prompt, fields.completion})) ||
                           picked.chat.contains(field.key);
      if (!is_used) {
        if (!field.value.is_null() && !is_empty_string(field.value)) use.add_unused(field.key);
      } else if (std::ranges::count(used, field.key) == 0) {
        used.push_back(field.key);
      } else if (rules == Rules::Current) {
        throw UsageError("the field '{}' appears twice in this record, and nothing says which counts", field.key);
      }
    }
  }

  JsonFields fields;
  Rules rules;
  bool has_chat_template;
  bool renders_pairs;
  bool sets_text = rules == Rules::Current ? fields.sets_text() : fields.text != JsonFields().text;
  bool sets_prompt = fields.prompt != JsonFields().prompt;
  bool sets_completion = fields.completion != JsonFields().completion;
  simdjson::dom::parser parser{};
  FieldUse use;
  std::vector<std::string_view> used;
};

RecordParser::RecordParser(JsonFields fields, Rules rules, bool has_chat_template, bool renders_pairs)
    : state_(std::make_unique<State>(State{std::move(fields), rules, has_chat_template, renders_pairs})) {}

RecordParser::~RecordParser() = default;

Record RecordParser::parse(std::string_view json, bool holds_only_strings) {
  std::optional<Object> object = state_->parse(json);
  std::string mended;
  if (!object) object = state_->parse(mended = without_odd_numbers(json, "null"));
  if (!object) throw UsageError("{}", explain_refusal(mended));
  auto [record, source] = state_->pick(*object, holds_only_strings);
  state_->count(*object, record, source);
  if (record.kind == RecordKind::Chat && !mended.empty()) {
    if (const std::string other = without_odd_numbers(json, "1"); other != mended)
      record.chat_with_stand_ins = state_->pick(state_->parse(other).value(), holds_only_strings).first.chat;
  }
  return std::move(record);
}

FieldUse RecordParser::take_use() { return std::exchange(state_->use, {}); }

}  // namespace braid::data
