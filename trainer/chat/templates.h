#pragma once

// The chat templates among a tokenizer's files.

#include "tokenizer/files.h"

namespace braid::chat {

/// The sources of chat templates, by name.
using TemplateSources = std::map<std::string, std::string>;

inline constexpr const char* kDefaultTemplate = "default";
/// Takes the place of the default template for chats that have tools.
inline constexpr const char* kToolTemplate = "tool_use";

/// The templates that transformers takes: the .jinja files, or else those in tokenizer_config.json, or else those in
/// chat_template.json.
TemplateSources templates_of(const TokenizerFiles& files);

/// The variables such as `bos_token` that transformers gives a template.
std::map<std::string, std::string> special_tokens_of(const TokenizerFiles& files);

/// The files with `templates` in place of their own.
TokenizerFiles with_templates(TokenizerFiles files, const TemplateSources& templates);

/// The files with the chat templates of `path` in place of their own. `path` is a file of Jinja, a
/// tokenizer_config.json, a chat_template.json or a model's folder. Throws a UsageError if it holds no valid template.
TokenizerFiles with_chat_template(TokenizerFiles files, const std::filesystem::path& path);

/// The local date, as "2026-12-31".
std::string today();

/// Whether a template among the files calls `strftime_now`, so that the text of a chat depends on the date.
bool uses_date(const TokenizerFiles& files);

/// A checksum of what decides the text of a chat, which `tokenizer_digest` does not cover: the templates and the
/// special tokens that they name. It leaves out the date, and is empty for files without a template.
std::string template_digest(const TokenizerFiles& files);

}  // namespace braid::chat
