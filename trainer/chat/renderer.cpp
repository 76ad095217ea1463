#include "chat/renderer.h"

#include <braid/error.h>

#include "chat/literal.h"
#include "jinja/print.h"

#include <algorithm>

namespace braid::chat {
namespace {

using jinja::string_value;
using jinja::Value;

constexpr const char* kSampleText = "Sample0";
constexpr const char* kSampleCallId = "call00001";  // Mistral's templates insist on nine characters.

Json text_part(const Json& text) { return {{"type", "text"}, {"text", text}}; }

bool is_parts(const Json& content) {
  return content.is_array() && std::ranges::all_of(content, [](const Json& part) { return part.contains("text"); });
}

Conversation sample_as_parts(Conversation chat) {
  for (Json& message : chat.messages) message["content"] = Json::array({text_part(message["content"])});
  return chat;
}

Json& function_of(Json& call) { return call.contains("function") ? call["function"] : call; }

/// A template that has reached a limit gets no further try.
template <typename Render>
std::optional<Rendering> unless_refused(const Render& render) {
  try {
    return render();
  } catch (const jinja::LimitError&) {
    throw;
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

/// Turns messages into a template's values, whose strings have tags that tell where they are from.
class Tagger {
 public:
  Value other(const Json& json) { return Value::from_json(json, tag({})); }

  Value message(const Json& message, size_t index, const std::optional<Json>& missing_content) {
    const int32_t written = tag({index, is_answer(message)});
    jinja::Entries entries;
    for (const auto& [key, field] : message.get_ref<const Json::object_t&>()) {
      Value value;
      if (key == "role") {
        value = Value::from_json(field);
      } else if (key == "tool_calls") {
        value = calls(field, written);
      } else {
        value = Value::from_json(field, key == "name" || key == "tool_responses" ? tag({index}) : written);
      }
      entries.emplace_back(string_value(key), std::move(value));
    }
    if (missing_content && !message.contains("content"))
      entries.emplace_back(string_value("content"), Value::from_json(*missing_content, written));
    return entries;
  }

  std::vector<Excerpt> excerpts(const jinja::Text& text) {
    std::vector<Excerpt> found;
    for (const jinja::Span& span : text.spans()) {
      Origin& origin = origins_[span.tag];
      if (origin.counts_once && std::exchange(origin.has_appeared, true)) continue;
      found.push_back({span.begin, span.end, origin.message, origin.is_spoken});
    }
    return found;
  }

 private:
  struct Origin {
    std::optional<size_t> message;
    bool is_spoken = false;
    /// For a call's name and id, which some templates repeat in the header of the tool's result.
    bool counts_once = false;
    bool has_appeared = false;
  };

  int32_t tag(const Origin& origin) {
    origins_.push_back(origin);
    return static_cast<int32_t>(origins_.size() - 1);
  }

  Value calls(const Json& list, int32_t written) {
    jinja::Values values;
    for (const Json& one : list) values.push_back(call(one, written));
    return values;
  }

  Value call(const Json& object, int32_t written, bool is_outer = true) {
    jinja::Entries entries;
    for (const auto& [key, field] : object.get_ref<const Json::object_t&>()) {
      const Origin once{origins_[written].message, origins_[written].is_spoken, true};
      entries.emplace_back(string_value(key),
                           key == "function" && is_outer
                               ? call(field, written, /*is_outer=*/false)
                               : Value::from_json(field, key == "name" || key == "id" ? tag(once) : written));
    }
    return entries;
  }

  std::vector<Origin> origins_;
};

}  // namespace

Conversation sample_chat(const std::vector<std::string>& roles) {
  Conversation chat;
  for (const std::string& role : roles) {
    Json message = {{"role", role}, {"content", kSampleText}};
    if (role == "tool") {
      message.update({{"tool_call_id", kSampleCallId}, {"name", "f"}});
      const Json function = {{"name", "f"}, {"arguments", {{"a", "b"}}}};
      chat.messages.back() = {{"role", "assistant"},
                              {"tool_calls", {{{"id", kSampleCallId}, {"type", "function"}, {"function", function}}}}};
    }
    chat.messages.push_back(std::move(message));
  }
  return chat;
}

Renderer::Renderer(const std::string& source, const std::map<std::string, std::string>& special_tokens,
                   const std::tm& now)
    : template_(source), now_(now), has_generation_prompt_(source.find("add_generation_prompt") != std::string::npos) {
  for (const auto& [role, token] : special_tokens)
    special_tokens_.emplace_back(string_value(role), string_value(token));
  probe_forms();
}

void Renderer::probe_forms() {
  const auto prints = [this](Conversation chat, size_t index, bool as_parts) {
    chat.messages[index]["content"] = as_parts ? Json::array({text_part("70701"), text_part("80802")}) : "7070180802";
    const std::string text = try_render(chat, chat.messages.size(), false).value_or(Rendering()).text;
    const auto has = [&text](const char* part) { return text.find(part) != std::string::npos; };
    return has("70701") && has("80802") && !has("1'}") && !has("1\"}");
  };
  content_forms_[""] = Form::Either;
  const Conversation exchange = sample_chat({"user", "assistant"});
  const bool needs_parts =
      !prints(exchange, 0, /*as_parts=*/false) && prints(sample_as_parts(exchange), 0, /*as_parts=*/true);
  const Form usual = content_forms_[""] = needs_parts ? Form::OnePart : Form::String;
  probe_arguments();
  const std::pair<Conversation, size_t> probes[] = {{exchange, 0},
                                                    {exchange, 1},
                                                    {sample_chat({"system", "user", "assistant"}), 0},
                                                    {sample_chat({"user", "assistant", "tool"}), 2}};
  for (const auto& [chat, index] : probes) {
    Form& form = content_forms_[chat.messages[index]["role"].get<std::string>()] = Form::Either;
    const bool takes_string = prints(chat, index, /*as_parts=*/false);
    const bool takes_parts = prints(chat, index, /*as_parts=*/true);
    form = takes_parts ? (takes_string ? Form::Either : Form::Structure) : (takes_string ? Form::String : usual);
  }
}

void Renderer::probe_arguments() {
  Conversation chat = sample_chat({"user", "assistant", "tool"});
  const std::optional<Rendering> with_object = try_render(chat, 2, false);
  function_of(chat.messages[1]["tool_calls"][0])["arguments"] = R"({"a": "b"})";
  const std::optional<Rendering> with_string = try_render(chat, 2, false);
  if (with_object && with_string && with_object->text == with_string->text) return;
  const bool prints_repr = with_object && with_object->text.find("{'a': 'b'}") != std::string::npos;
  arguments_form_ = with_string && (!with_object || prints_repr) ? Form::String : Form::Structure;
}

std::optional<Json> Renderer::converted(const Json& message) const {
  std::optional<Json> result;
  const auto changed = [&]() -> Json& { return result ? *result : result.emplace(message); };
  if (const auto content = message.find("content"); content != message.end()) {
    const auto own = content_forms_.find(message.at("role").get_ref<const std::string&>());
    const Form form = own != content_forms_.end() ? own->second : content_forms_.at("");
    if ((form == Form::Structure || form == Form::OnePart) && content->is_string())
      changed()["content"] = Json::array({text_part(*content)});
    if ((form == Form::String || form == Form::OnePart) && is_parts(*content)) {
      std::string joined;
      for (const Json& part : *content) joined += part.at("text").get_ref<const std::string&>();
      changed()["content"] = form == Form::String ? Json(joined) : Json::array({text_part(joined)});
    }
  }
  if (arguments_form_ == Form::Either || !message.contains("tool_calls")) return result;
  for (Json& call : changed()["tool_calls"]) {
    Json& arguments = function_of(call)["arguments"];
    if (arguments.is_null() || arguments == Json("")) arguments = Json::object();
    if (arguments_form_ == Form::String && !arguments.is_string()) {
      arguments = jinja::to_json(Value::from_json(arguments)).view();
    } else if (arguments_form_ == Form::Structure && arguments.is_string()) {
      arguments = parse_structure(arguments.get_ref<const std::string&>()).value_or(arguments);
    }
  }
  return result;
}

Rendering Renderer::render_with(const Conversation& chat, size_t count, bool add_generation_prompt,
                                const std::optional<Json>& missing_content) const {
  Tagger tagger;
  jinja::Values messages;
  for (size_t index = 0; index < count; ++index) {
    const std::optional<Json> other = converted(chat.messages[index]);
    messages.push_back(tagger.message(other ? *other : chat.messages[index], index, missing_content));
  }
  jinja::Entries variables = {{string_value("messages"), std::move(messages)},
                              {string_value("tools"), tagger.other(chat.tools)},
                              {string_value("documents"), tagger.other(chat.documents)},
                              {string_value("add_generation_prompt"), add_generation_prompt}};
  variables.insert(variables.end(), special_tokens_.begin(), special_tokens_.end());
  for (const auto& item : chat.variables.items())
    set_entry(variables, string_value(item.key()), Value::from_json(item.value()));
  const jinja::Text text = template_.render(variables, now_);
  return {std::string(text.view()), tagger.excerpts(text)};
}

// Beside tool calls, some templates need the content to be absent, some to be None, and some to be a string.
Rendering Renderer::render(const Conversation& chat, size_t count, bool add_generation_prompt) const {
  const auto has_content = [](const Json& message) { return message.contains("content"); };
  if (!std::all_of(chat.messages.begin(), chat.messages.begin() + static_cast<ptrdiff_t>(count), has_content)) {
    for (const std::optional<Json>& content : {std::optional<Json>(), std::make_optional<Json>()}) {
      if (auto rendering = unless_refused([&] { return render_with(chat, count, add_generation_prompt, content); }))
        return std::move(*rendering);
    }
  }
  return render_with(chat, count, add_generation_prompt, std::make_optional<Json>(""));
}

std::optional<Rendering> Renderer::try_render(const Conversation& chat, size_t count,
                                              bool add_generation_prompt) const {
  return unless_refused([&] { return render(chat, count, add_generation_prompt); });
}

}  // namespace braid::chat
