#include "chat/records.h"

#include <braid/error.h>

#include "chat/chat.h"
#include "chat/literal.h"
#include "support/choices.h"

#include <algorithm>
#include <map>

namespace braid::chat {
namespace {

/// OpenAI's name for each name of a role.
const std::map<std::string, std::string> kRoles = {{"system", "system"},
                                                   {"developer", "developer"},
                                                   {"user", "user"},
                                                   {"human", "user"},
                                                   {"assistant", "assistant"},
                                                   {"gpt", "assistant"},
                                                   {"chatgpt", "assistant"},
                                                   {"bing", "assistant"},
                                                   {"bard", "assistant"},
                                                   {"bot", "assistant"},
                                                   {"ai", "assistant"},
                                                   {"model", "assistant"},
                                                   {"function_call", "function_call"},
                                                   {"tool", "tool"},
                                                   {"function_response", "tool"}};

/// Null if `object` has no such field.
const Json& field_of(const Json& object, const char* name) {
  static const Json kAbsent;
  const auto found = object.find(name);
  return found == object.end() ? kAbsent : *found;
}

/// Whether a field is null, an empty list, or an empty cell.
bool is_blank(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

[[noreturn]] void refuse(std::string_view place, std::string_view expected, const Json& value) {
  if (value.is_null()) throw UsageError("{} is missing; it must be {}", place, expected);
  if (value.is_structured()) throw UsageError("{} must be {}, not an {}", place, expected, value.type_name());
  throw UsageError("{} must be {}, not {:.60}", place, expected,
                   value.dump(-1, ' ', false, Json::error_handler_t::replace));
}

/// A list or an object, which a cell may hold as a string.
Json structured(const Json& value, std::string_view place, std::string_view expected) {
  if (value.is_structured()) return value;
  std::optional<Json> parsed = value.is_string() ? parse_literal(value.get_ref<const std::string&>()) : std::nullopt;
  if (!parsed) refuse(place, fmt::format("{}, or a string with the JSON of that", expected), value);
  return std::move(*parsed);
}

Json list_in(const Json& value, std::string_view place, std::string_view expected) {
  if (is_blank(value)) return Json::array();
  Json list = structured(value, place, expected);
  if (!list.is_array()) refuse(place, expected, list);
  return list;
}

/// Tables give each object the keys of all the others, as null.
Json without_nulls(Json object, std::string_view place) {
  if (!object.is_object()) refuse(place, "an object", object);
  Json kept = Json::object();
  for (auto& [key, value] : object.get_ref<Json::object_t&>()) {
    if (!value.is_null()) kept.get_ref<Json::object_t&>().emplace_back(key, std::move(value));
  }
  return kept;
}

std::string text_in(const Json& value, std::string_view place) {
  if (value.is_null() || value.is_structured()) refuse(place, "a string", value);
  return value.is_string() ? value.get<std::string>() : value.dump();
}

/// Whether `item` has a known role, and something that the role says.
bool is_plainly_a_message(const Json& item) {
  const Json& role = field_of(item, "role");
  return role.is_string() && kRoles.contains(detail::lowercase(role.get_ref<const std::string&>())) &&
         (item.contains("content") || item.contains("tool_calls"));
}

/// A string may also be a text that holds JSON, such as an answer that lists people and their roles. So it counts only
/// if it is plainly a list of messages, of which the first has `first_role`, if that is given.
bool holds_messages(const Json& value, const char* first_role = nullptr) {
  if (!value.is_string()) return value.is_array() && !value.empty() && value.front().contains("role");
  const auto& text = value.get_ref<const std::string&>();
  if (!text.starts_with('[') || text.find("role") == std::string::npos) return false;
  const Json list = parse_literal(text).value_or(Json());
  return holds_messages(list) && std::ranges::all_of(list, is_plainly_a_message) &&
         (first_role == nullptr || list.front()["role"] == first_role);
}

Json read_content(Json content, bool is_result, const std::string& place) {
  const auto is_part = [](const Json& item) { return item.contains("type") || item.contains("text"); };
  if (content.is_string() || (is_result && !(content.is_array() && std::ranges::all_of(content, is_part))))
    return content;
  if (!content.is_structured()) return content.dump();
  if (!content.is_array()) refuse(place, "a string or a list of parts", content);
  for (size_t index = 0; index < content.size(); ++index) {
    const std::string own = fmt::format("{}[{}]", place, index);
    Json& part = content[index];
    part = part.is_string() ? Json{{"type", "text"}, {"text", part}} : without_nulls(std::move(part), own);
    const std::string type = part.contains("type") ? text_in(part["type"], own + ".type") : "text";
    if (type != "text" && type != "input_text" && type != "output_text")
      throw UsageError("{} is a part of the type '{:.40}', but braid trains on text alone", own, type);
    if (!field_of(part, "text").is_string()) refuse(own + ".text", "a string", field_of(part, "text"));
    part["type"] = "text";
  }
  return content;
}

Json read_calls(const Json& value, const std::string& place) {
  Json calls = list_in(value, place, "a list of calls");
  for (size_t index = 0; index < calls.size(); ++index) {
    const std::string own = fmt::format("{}[{}]", place, index);
    Json& call = calls[index] = without_nulls(std::move(calls[index]), own);
    if (call.contains("function")) call["function"] = without_nulls(std::move(call["function"]), own + ".function");
    const Json& name = field_of(call.contains("function") ? call["function"] : call, "name");
    if (!name.is_string()) refuse(own + ".function.name", "a string", name);
  }
  return calls;
}

/// Functions or calls, each inside the object that OpenAI's tools have.
Json as_tools(Json functions) {
  if (!functions.is_array()) functions = Json::array({std::move(functions)});
  for (Json& function : functions) {
    if (!function.contains("function")) function = {{"type", "function"}, {"function", std::move(function)}};
  }
  return functions;
}

/// OpenAI's name for a role. A `role` that braid does not know is left to the template.
std::string read_role(const Json& value, bool must_be_known, const std::string& place) {
  if (!value.is_string()) refuse(place, "a role such as 'user' or 'assistant'", value);
  std::string name = detail::lowercase(value.get_ref<const std::string&>());
  std::erase(name, ' ');
  if (const auto known = kRoles.find(name); known != kRoles.end()) return known->second;
  if (!must_be_known) return value;
  if (name == "observation" || name == "function") return "tool";
  refuse(place, "system, human, gpt, function_call or observation", value);
}

bool read_weight(const Json& weight, const std::string& place) {
  if (weight.is_null() || weight.is_boolean()) return weight != Json(false);
  if (weight != 0 && weight != 1) refuse(place, "0 or 1", weight);
  return weight == 1;
}

void add_message(Conversation& chat, Json given, const std::string& place, bool may_be_trained) {
  Json message = without_nulls(std::move(given), place);
  const bool is_sharegpt = !message.contains("role") && message.contains("from");
  const char* role_key = is_sharegpt ? "from" : "role";
  std::string role = read_role(field_of(message, role_key), is_sharegpt, place + "." + role_key);
  const bool has_weight = read_weight(field_of(message, "weight"), place + ".weight");
  message.erase("weight");
  if (is_sharegpt) {
    Json value = field_of(message, "value");
    if (value.is_null() && !message.contains("tool_calls")) refuse(place + ".value", "a string", value);
    message.erase("from");
    message.erase("value");
    if (!value.is_null()) message["content"] = std::move(value);
  }
  if (role == "function_call") {
    role = "assistant";
    message["function_call"] = structured(field_of(message, "content"), place + "'s text", "a call or a list of calls");
    message.erase("content");
  }
  if (message.contains("function_call") && is_blank(field_of(message, "tool_calls"))) {
    message["tool_calls"] = as_tools(field_of(message, "function_call"));
    message.erase("function_call");
  }
  message["role"] = role;
  if (!message.contains("content") && message.contains("refusal")) message["content"] = Json(message["refusal"]);
  if (message.contains("tool_calls")) message["tool_calls"] = read_calls(message["tool_calls"], place + ".tool_calls");
  if (field_of(message, "tool_calls").empty()) message.erase("tool_calls");
  if (message.contains("content")) {
    const bool is_result = role != "system" && role != "user" && role != "assistant";
    message["content"] = read_content(std::move(message["content"]), is_result, place + ".content");
  } else if (message.size() == 1 || role == "user") {
    refuse(place + ".content", "a string or a list of parts", {});
  }
  chat.is_trained.push_back(may_be_trained && has_weight && role == "assistant");
  chat.messages.push_back(std::move(message));
}

void add_text(Conversation& chat, const char* role, std::string text) {
  add_message(chat, {{"role", role}, {"content", std::move(text)}}, role, /*may_be_trained=*/true);
}

void add_messages(Conversation& chat, const Json& record, const char* name, bool may_be_trained) {
  if (field_of(record, name).is_object() && field_of(record, name).contains("0"))
    throw UsageError("{} is a whole column, as pandas' to_json writes by default; pass it orient='records'", name);
  Json messages = list_in(field_of(record, name), name, "a list of messages");
  for (size_t index = 0; index < messages.size(); ++index)
    add_message(chat, std::move(messages[index]), fmt::format("{}[{}]", name, index), may_be_trained);
}

void add_pair(Conversation& chat, const Json& record) {
  const auto add = [&](const char* name, const char* role) {
    const Json& value = field_of(record, name);
    if (value.is_null()) refuse(name, "a list of messages", value);
    if (!value.is_array() && !holds_messages(value)) return add_text(chat, role, text_in(value, name));
    add_messages(chat, record, name, /*may_be_trained=*/name == std::string_view("completion"));
  };
  add("prompt", "user");
  const auto asked = std::ssize(chat.messages);
  add("completion", "assistant");
  // The completions of preference data often repeat their prompt.
  const auto repeat = chat.messages.begin() + asked;
  if (std::ssize(chat.messages) > 2 * asked && std::equal(chat.messages.begin(), repeat, repeat)) {
    chat.messages.erase(repeat, repeat + asked);
    chat.is_trained.erase(chat.is_trained.begin() + asked, chat.is_trained.begin() + (2 * asked));
  }
}

void add_alpaca(Conversation& chat, const Json& record) {
  constexpr std::string_view kHistory = "a list of [instruction, output] pairs";
  for (const Json& pair : list_in(field_of(record, "history"), "history", kHistory)) {
    if (!pair.is_array() || pair.size() != 2) throw UsageError("history must be {}", kHistory);
    add_text(chat, "user", text_in(pair[0], "an instruction in history"));
    add_text(chat, "assistant", text_in(pair[1], "an output in history"));
  }
  std::string request = text_in(field_of(record, "instruction"), "instruction");
  if (const Json& input = field_of(record, "input"); !is_blank(input))
    request += (request.empty() ? "" : "\n\n") + text_in(input, "input");
  add_text(chat, "user", std::move(request));
  add_text(chat, "assistant", text_in(field_of(record, "output"), "output"));
}

/// A list of objects, or null in place of an empty one.
Json objects_in(const Json& record, const char* name) {
  Json list = list_in(field_of(record, name), name, "a list of objects");
  for (size_t index = 0; index < list.size(); ++index) {
    const std::string place = fmt::format("{}[{}]", name, index);
    list[index] = without_nulls(structured(list[index], place, "an object"), place);
  }
  return list.empty() ? Json() : list;
}

/// Few templates read the documents, so a field of that name that holds something else is passed on as it is.
Json read_documents(const Json& record) {
  try {
    return objects_in(record, "documents");
  } catch (const UsageError&) {
    return field_of(record, "documents");
  }
}

/// The field that holds the record's messages, or else null.
const char* list_field(const Json& record) {
  for (const char* name : {"messages", "conversations"}) {
    if (const Json& value = field_of(record, name); value.is_array() || !is_blank(value)) return name;
  }
  return nullptr;
}

bool is_conversational_pair(const Json& record) {
  return holds_messages(field_of(record, "prompt")) || holds_messages(field_of(record, "completion"), "assistant");
}

}  // namespace

bool is_chat(const Json& record) {
  return list_field(record) != nullptr || is_conversational_pair(record) ||
         (!field_of(record, "instruction").is_null() && !field_of(record, "output").is_null());
}

Conversation read_conversation(const Json& record) {
  if (const Json& images = field_of(record, "images"); !is_blank(images) && images != "[]")
    throw UsageError("the record has images, but braid trains on text alone");
  Conversation chat;
  const char* list = list_field(record);
  if (is_conversational_pair(record) && (list == nullptr || !field_of(record, "completion").is_null())) {
    add_pair(chat, record);
  } else if (list != nullptr) {
    add_messages(chat, record, list, /*may_be_trained=*/true);
  } else {
    add_alpaca(chat, record);
  }
  if (const Json& system = field_of(record, "system");
      !is_blank(system) && !chat.messages.empty() && chat.messages.front()["role"] != "system") {
    const Json content = read_content(system, /*is_result=*/false, "system");
    chat.messages.insert(chat.messages.begin(), Json{{"role", "system"}, {"content", content}});
    chat.is_trained.insert(chat.is_trained.begin(), false);
  }

  chat.documents = read_documents(record);
  chat.tools = objects_in(record, "tools");
  const bool has_bare_functions = chat.tools.is_null() || (list != nullptr && list != std::string_view("messages"));
  if (chat.tools.is_null()) chat.tools = objects_in(record, "functions");
  if (has_bare_functions && !chat.tools.is_null()) chat.tools = as_tools(std::move(chat.tools));

  constexpr const char* kVariables = "chat_template_kwargs";
  if (const Json& variables = field_of(record, kVariables); !is_blank(variables))
    chat.variables = without_nulls(structured(variables, kVariables, "an object"), kVariables);
  for (const char* own : {"messages", "add_generation_prompt"}) {
    if (chat.variables.contains(own)) throw UsageError("{} must not set '{}'", kVariables, own);
  }
  return chat;
}

}  // namespace braid::chat
