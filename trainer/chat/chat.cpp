#include "chat/chat.h"

#include <braid/error.h>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

namespace braid::chat {

bool is_chat(const nlohmann::ordered_json& record) {
  const auto has = [&](const char* name) { return record.contains(name) && !record[name].is_null(); };
  return has("messages") || has("conversations") || (has("instruction") && has("output")) ||
         (has("prompt") && record["prompt"].is_array());
}

struct Encoder::Parts {};

Encoder::Encoder(const TokenizerFiles&, Tokenizer, std::string) {}
Encoder::Encoder(Encoder&&) noexcept = default;
Encoder& Encoder::operator=(Encoder&&) noexcept = default;
Encoder::~Encoder() = default;

EncodedChat Encoder::encode(const nlohmann::ordered_json&) { throw UsageError("braid cannot render chats yet"); }

TokenizerFiles with_end_of_turn(TokenizerFiles files) { return files; }
TokenizerFiles with_chat_template(TokenizerFiles, const std::filesystem::path&) {
  throw UsageError("braid cannot render chats yet");
}
std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return fmt::format("{:%F}", *localtime_r(&now, &local));
}
bool uses_date(const TokenizerFiles&) { return false; }
std::string template_digest(const TokenizerFiles&) { return ""; }

}  // namespace braid::chat
