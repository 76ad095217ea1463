// chat_probe reads a list of requests from standard input, and prints a list of replies. A reply that failed is
// {"error": message}.
//
// {"template": source, "variables": {...}} renders a template, and gets {"text": ...}.
// {"tokenizer": folder, "records": [...]} encodes chats, and gets {"chats": [a reply for each], ...}. It may also have
// a "chat_template" (a path), a "date", a "question" to make a prompt of, and "end_of_turn": true.

#include <braid/error.h>

#include "chat/chat.h"
#include "jinja/template.h"

#include <nlohmann/json.hpp>

#include <iostream>

namespace {

namespace chat = braid::chat;
using Json = nlohmann::ordered_json;

template <typename Answer>
Json or_error(const Answer& answer) {
  try {
    return answer();
  } catch (const braid::UsageError& error) {
    return {{"error", error.what()}};
  }
}

Json rendered(const Json& request) {
  const braid::jinja::Template parsed(request.at("template").get<std::string>());
  const auto variables = braid::jinja::Value::from_json(request.at("variables"), 0);
  return {{"text", parsed.render(variables.mapping().entries).view()}};
}

Json encoded(const Json& request) {
  const std::string folder = request.at("tokenizer");
  static std::map<std::string, std::pair<braid::TokenizerFiles, braid::Tokenizer>> loaded;
  if (!loaded.contains(folder)) {
    const braid::TokenizerFiles files = braid::read_tokenizer_files(folder);
    loaded.try_emplace(folder, files, braid::Tokenizer(files));
  }
  auto [files, tokenizer] = loaded.at(folder);
  if (request.contains("chat_template"))
    files = chat::with_chat_template(std::move(files), request["chat_template"].get<std::string>());
  if (request.contains("end_of_turn")) {
    files = chat::with_end_of_turn(std::move(files));
    tokenizer = braid::Tokenizer(files);
  }
  chat::Encoder encoder(files, tokenizer, request.value("date", chat::today()));
  Json reply = {{"chats", Json::array()},
                {"end_of_text", tokenizer.spelling(tokenizer.end_of_text().value_or(-1))},
                {"digest", chat::template_digest(files)},
                {"uses_date", chat::uses_date(files)}};
  for (const Json& record : request.at("records")) {
    reply["chats"].push_back(or_error([&]() -> Json {
      if (!chat::is_chat(record)) return nullptr;
      const chat::EncodedChat one = encoder.encode(record);
      return {{"text", one.text}, {"tokens", one.tokens}, {"trained", one.trained}};
    }));
  }
  if (request.contains("question")) {
    const chat::ChatPrompt prompt = encoder.prompt(request["question"].get<std::string>());
    reply["prompt"] = {{"text", prompt.text}, {"stops", prompt.stops}};
  }
  return reply;
}

}  // namespace

int main() {
  Json replies = Json::array();
  for (const Json& request : Json::parse(std::cin))
    replies.push_back(or_error([&] { return request.contains("template") ? rendered(request) : encoded(request); }));
  std::cout << replies;
}
