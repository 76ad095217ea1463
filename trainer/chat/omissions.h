#pragma once

// What a chat holds that does not reach the model, or the loss.

#include "chat/renderer.h"

#include <set>

namespace braid::chat {

/// Returns a clause for the user on each part of `chat` that `rendering` lacks, and on each role that braid does not
/// know. Takes each message of tool calls out of the loss that the template has turned into an empty answer.
std::set<std::string> note_omissions(Conversation& chat, const Rendering& rendering);

}  // namespace braid::chat
