#pragma once

// The chat templates among a tokenizer's files.

#include "tokenizer/files.h"

#include <optional>

namespace braid::chat {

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
