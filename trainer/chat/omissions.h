#pragma once

// What a chat holds that does not reach the model, or the loss.

#include "chat/renderer.h"

#include <set>

namespace braid::chat {

/// Returns a clause for the user on each part of `chat` that `rendering` lacks, and on each role that braid does not
/// know. Throws a UsageError if the template has turned a message of tool calls into an empty answer to train on.
std::set<std::string> find_omissions(const Conversation& chat, const Rendering& rendering);

}  // namespace braid::chat
