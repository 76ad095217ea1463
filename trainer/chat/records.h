#pragma once

// The formats in which people keep chats, as the one form that chat templates take.

#include <nlohmann/json.hpp>

#include <vector>

namespace braid::chat {

using Json = nlohmann::ordered_json;

struct Conversation {
  /// OpenAI's messages. Each has a `role`, and no key that is null. A `content` is a string, a list of text parts, or
  /// a tool's result.
  Json messages = Json::array();
  std::vector<bool> is_trained;     ///< For each message.
  Json tools;                       ///< A list, or null.
  Json documents;                   ///< Null if there are none.
  Json variables = Json::object();  ///< The record's `chat_template_kwargs`.
};

/// Throws a UsageError that names the field, and what it should hold.
Conversation read_conversation(const Json& record);

/// Whether a message is the assistant's.
inline bool is_answer(const Json& message) { return message.at("role").get_ref<const std::string&>() == "assistant"; }

}  // namespace braid::chat
