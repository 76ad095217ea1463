#include "chat/omissions.h"

#include <fmt/format.h>

#include <algorithm>

namespace braid::chat {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

/// Whether the message has that key, with more than white space.
bool says_something(const Json& message, const char* key) {
  if (!message.contains(key)) return false;
  const Json& value = message[key];
  return value.is_string() ? value.get_ref<const std::string&>().find_first_not_of(kSpace) != std::string::npos
                           : !value.empty();
}

bool names_every_call(const Json& message, const std::string& text) {
  return std::ranges::all_of(message.value("tool_calls", Json::array()), [&](const Json& call) {
    return text.find(call.value("function", call).at("name").get<std::string>()) != std::string::npos;
  });
}

/// Templates drop the reasoning of earlier turns on purpose, but keep the last turn's if they know the key at all.
bool lacks_reasoning(const Json& last, const std::string& text) {
  if (!says_something(last, "reasoning_content") || !last["reasoning_content"].is_string()) return false;
  const std::string_view reasoning = last["reasoning_content"].get_ref<const std::string&>();
  const size_t begin = reasoning.find_first_not_of(kSpace);
  return text.find(reasoning.substr(begin, reasoning.find_last_not_of(kSpace) + 1 - begin)) == std::string::npos;
}

}  // namespace

std::set<std::string> note_omissions(Conversation& chat, const Rendering& rendering) {
  std::vector<bool> appears(chat.messages.size());
  bool has_tools = false;
  for (const Excerpt& excerpt : rendering.excerpts) {
    has_tools |= !excerpt.message;
    if (excerpt.message && excerpt.end > excerpt.begin &&
        excerpt.is_spoken == is_answer(chat.messages[*excerpt.message]))
      appears[*excerpt.message] = true;
  }

  std::set<std::string> found;
  const auto note_missing = [&](std::string_view what) {
    found.insert(fmt::format("the chat template leaves out {}", what));
  };
  if (!chat.tools.is_null() && !has_tools) note_missing("the tools");
  if (lacks_reasoning(chat.messages.back(), rendering.text)) note_missing("reasoning_content");
  for (size_t index = 0; index < appears.size(); ++index) {
    const Json& message = chat.messages[index];
    const auto& role = message["role"].get_ref<const std::string&>();
    if (!appears[index] && says_something(message, "content")) {
      note_missing(fmt::format("a message of the role '{:.40}'", role));
    } else if (!appears[index] && chat.is_trained[index] && message.contains("tool_calls")) {
      chat.is_trained[index] = false;
      note_missing(
          "tool calls, so a message that has only calls is not trained on; name a template that has tool calls as "
          "data.chat_template (--chat-template)");
    } else if (chat.is_trained[index] && !says_something(message, "content") && message.size() <= 2 &&
               !message.contains("tool_calls")) {
      found.insert("an answer is empty, so the model is taught to say nothing; fill it in, or remove the record");
    } else if (!names_every_call(message, rendering.text)) {
      note_missing("tool calls");
    } else if (!std::set<std::string_view>{"system", "developer", "user", "assistant", "tool"}.contains(role)) {
      found.insert(fmt::format("the role '{:.40}' is not trained on, since it is not 'assistant'", role));
    }
  }
  return found;
}

}  // namespace braid::chat
