#pragma once

#include "chat/records.h"
#include "jinja/template.h"

#include <map>

namespace braid::chat {

/// Bytes of a rendered chat that stem from the record. All other bytes are the template's own.
struct Excerpt {
  size_t begin = 0;
  size_t end = 0;
  std::optional<size_t> message;  ///< None for the tools and documents.
  bool is_spoken = false;         ///< Whether the assistant wrote them.
};

struct Rendering {
  std::string text;
  std::vector<Excerpt> excerpts;  ///< In order.

  /// What the template writes after the last excerpt.
  std::string_view tail() const { return std::string_view(text).substr(excerpts.empty() ? 0 : excerpts.back().end); }
};

/// Gives a chat template the variables that `apply_chat_template` gives it.
///
/// Templates differ in the forms that they take: a content as a string or as parts, a call's arguments as an object or
/// as JSON. Given the other form, many print nothing, or Python's repr. So the renderer first tries each form on a
/// small chat, and then converts the forms that this template does not take, and only those.
class Renderer {
 public:
  /// Throws a UsageError that begins with the line of a mistake in `source`, as `render` does.
  Renderer(const std::string& source, const std::map<std::string, std::string>& special_tokens, const std::tm& now);

  /// Renders the first `count` messages.
  Rendering render(const Conversation& chat, size_t count, bool add_generation_prompt) const;
  /// The same, or nothing if the template refuses.
  std::optional<Rendering> try_render(const Conversation& chat, size_t count, bool add_generation_prompt) const;

  /// Whether the template knows the variable `add_generation_prompt`.
  bool has_generation_prompt() const { return has_generation_prompt_; }

 private:
  /// A `Structure` is parts, or an object. Some templates print only the first of the parts.
  enum class Form : uint8_t { Either, String, Structure, OnePart };

  void probe_forms();
  void probe_arguments();
  Rendering render_with(const Conversation& chat, size_t count, bool add_generation_prompt,
                        const std::optional<Json>& missing_content) const;
  /// The message in the template's forms, or nothing if it has them already.
  std::optional<Json> converted(const Json& message) const;

  jinja::Template template_;
  jinja::Entries special_tokens_;
  std::tm now_;
  bool has_generation_prompt_;
  std::map<std::string, Form> content_forms_;  // By role. The entry "" is for any other role.
  Form arguments_form_ = Form::Either;
};

/// A chat of one short message for each of the roles, in which an assistant before a tool calls that tool.
Conversation sample_chat(const std::vector<std::string>& roles);

}  // namespace braid::chat
