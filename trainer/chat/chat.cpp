#include "chat/chat.h"

#include "chat/omissions.h"
#include "chat/token_mask.h"
#include "jinja/strings.h"
#include "tokenizer/companions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

namespace braid::chat {
namespace {

constexpr const char* kEndRole = "eos_token";

/// The start of that day.
std::tm parse_date(const std::string& date) {
  std::tm day{};
  const char* end = strptime(date.c_str(), "%Y-%m-%d", &day);
  if (end == nullptr || *end != '\0') throw UsageError("the date of chats must be like 2026-12-31, not '{}'", date);
  timegm(&day);
  return day;
}

/// Calls `use`, and says of a template's error that it is one.
template <typename Use>
decltype(auto) naming_template(const Use& use) {
  try {
    return use();
  } catch (const UsageError& error) {
    if (!std::string_view(error.what()).starts_with("line ")) throw;
    throw UsageError("the chat template, {}", error.what());
  }
}

/// The added token with that spelling.
std::optional<int32_t> added_token(const Tokenizer& tokenizer, const std::string& spelling) {
  std::vector<int32_t> tokens;
  tokenizer.encode(spelling, tokens);
  const auto found = std::ranges::find_if(
      tokens, [&](int32_t token) { return tokenizer.is_added(token) && tokenizer.spelling(token) == spelling; });
  return found == tokens.end() ? std::nullopt : std::optional(*found);
}

/// Takes the end-of-turn token from each answer that has it already, since the template adds one.
void drop_own_ends(Conversation& chat, const std::vector<std::string>& ends, const Tokenizer& tokenizer) {
  for (Json& message : chat.messages) {
    if (!is_answer(message) || !message.contains("content") || message["content"].empty()) continue;
    Json& content = message["content"];
    auto& text = (content.is_string() ? content : content.back()["text"]).get_ref<std::string&>();
    const std::string_view words(text.data(), jinja::skip_space_backwards(text, text.size()));
    const auto own = std::ranges::find_if(ends, [&](const std::string& end) { return words.ends_with(end); });
    if (own != ends.end() && added_token(tokenizer, *own)) text.resize(words.size() - own->size());
  }
}

/// Why a model that has learnt these `ends` of a turn will not stop at them. Empty if it will.
std::string why_no_stop(const std::vector<std::string>& ends, const Tokenizer& tokenizer) {
  if (ends.empty())
    return "the chat template ends an answer with no token, so the model is not taught to stop; write {{ eos_token }} "
           "after an answer";
  if (added_token(tokenizer, ends.front())) return "";
  return fmt::format(
      "an answer ends with {:?}, which is no special token of the tokenizer, so an export will not stop at it; use a "
      "template that writes "
      "{{{{ eos_token }}}} after an answer, or add that token and set data.tokenizer and model.vocabulary",
      ends.front());
}

}  // namespace

struct Encoder::Parts {
  /// A template with all that has been found out about it.
  struct Format {
    Format(const std::string& source, const std::map<std::string, std::string>& special_tokens, const std::tm& now,
           const Tokenizer& tokenizer)
        : renderer(source, special_tokens, now),
          turns(renderer, tokenizer),
          stop_notice(why_no_stop(turns.turn_ends(), tokenizer)) {}

    Renderer renderer;
    TurnFinder turns;
    std::string stop_notice;
  };

  const Format& format_for(const Conversation& chat) {
    if (templates.empty()) {
      throw UsageError(
          "the tokenizer has no chat template; name a .jinja file, or the folder of a model that has one, "
          "as data.chat_template or --chat-template. `braid prepare` also needs the model as --tokenizer");
    }
    const char* name = !chat.tools.is_null() && templates.contains(kToolTemplate) ? kToolTemplate : kDefaultTemplate;
    if (!templates.contains(name)) {
      throw UsageError(
          "the tokenizer has the chat templates {}, but none named 'default'; name a .jinja file as "
          "data.chat_template or --chat-template",
          fmt::join(std::views::keys(templates), ", "));
    }
    return naming_template([&]() -> const Format& {
      return formats.try_emplace(name, templates.at(name), special_tokens, now, tokenizer).first->second;
    });
  }

  Tokenizer tokenizer;
  TemplateSources templates;
  std::map<std::string, std::string> special_tokens;
  std::tm now;
  std::map<std::string, Format> formats;
};

Encoder::Encoder(const TokenizerFiles& files, Tokenizer tokenizer, const std::string& date)
    : parts_(std::make_unique<Parts>(
          Parts{std::move(tokenizer), templates_of(files), special_tokens_of(files), parse_date(date)})) {
  if (const std::optional<int32_t> end = parts_->tokenizer.end_of_text())
    parts_->special_tokens.emplace(kEndRole, parts_->tokenizer.spelling(*end));
}

Encoder::Encoder(Encoder&&) noexcept = default;
Encoder& Encoder::operator=(Encoder&&) noexcept = default;
Encoder::~Encoder() = default;

EncodedChat Encoder::encode(const Json& record) {
  Conversation chat = read_conversation(record);
  const Parts::Format& format = parts_->format_for(chat);
  if (chat.messages.empty()) return {};
  drop_own_ends(chat, format.turns.turn_ends(), parts_->tokenizer);
  Rendering rendering = naming_template([&] { return format.renderer.render(chat, chat.messages.size(), false); });
  EncodedChat encoded{.notices = note_omissions(chat, rendering)};
  if (!format.stop_notice.empty()) encoded.notices.insert(format.stop_notice);
  const std::vector<ByteRange> turns = naming_template([&] { return format.turns.trained_turns(chat, rendering); });
  parts_->tokenizer.encode(rendering.text, encoded.tokens);
  encoded.trained = token_mask(parts_->tokenizer, rendering.text, encoded.tokens, turns);
  encoded.text = std::move(rendering.text);
  return encoded;
}

ChatPrompt Encoder::prompt(const std::string& question, const std::optional<std::string>& system) {
  if (!jinja::is_utf8(question) || !jinja::is_utf8(system.value_or("")))
    throw UsageError("the prompt and the system message of a chat must be UTF-8");
  Conversation chat;
  if (system) chat.messages.push_back({{"role", "system"}, {"content", *system}});
  chat.messages.push_back({{"role", "user"}, {"content", question}});
  const Parts::Format& format = parts_->format_for(chat);
  ChatPrompt prompt;
  prompt.text = naming_template([&] { return format.turns.generation_prompt(chat); });
  parts_->tokenizer.encode(prompt.text, prompt.tokens);
  prompt.stops = format.turns.turn_ends();
  const std::string& next = format.turns.after_answer();
  if (const size_t end = jinja::skip_space_backwards(next, next.size()); prompt.stops.empty() && end > 0)
    prompt.stops = {next.substr(0, end)};
  return prompt;
}

std::vector<std::string> Encoder::turn_ends() { return parts_->format_for({}).turns.turn_ends(); }

TokenizerFiles with_end_of_turn(TokenizerFiles files) {
  TemplateSources templates = templates_of(files);
  if (!templates.contains(kDefaultTemplate)) return files;
  const Tokenizer tokenizer(files);
  const std::vector<std::string> ends = Encoder(files, tokenizer).turn_ends();
  const std::optional<int32_t> end = ends.empty() ? std::nullopt : added_token(tokenizer, ends.front());
  if (!end || end == tokenizer.end_of_text()) return files;

  // A template that prints eos_token must go on printing the old one.
  const nlohmann::json old = tokenizer.spelling(tokenizer.end_of_text().value_or(-1));
  bool has_changed = false;
  for (auto& [name, text] : templates) {
    if (text.find(kEndRole) == std::string::npos) continue;
    text = fmt::format("{{% set {} = {} %}}\n{}", kEndRole, old.dump(), text);
    has_changed = true;
  }
  if (has_changed) files = with_templates(std::move(files), templates);
  for (const char* file : {detail::kTokenizerSettingsFile, detail::kRolesFile}) {
    if (file == detail::kRolesFile && !files.contains(file)) continue;
    nlohmann::json settings = detail::parse_file(files, file);
    settings[kEndRole] = ends.front();
    files[file] = settings.dump(2);
  }
  return files;
}

}  // namespace braid::chat
