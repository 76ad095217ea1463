#pragma once

// Finds the assistant's turns in a rendered chat, with or without the template's help.
//
// The excerpts say where each message's own text went. What lies between two excerpts is the template's: the end of one
// turn, the header of the next, and the markup that the assistant writes, such as <tool_call>. A turn begins where that
// text stops agreeing with the prompt from which the model would generate the turn, and it ends with the first
// end-of-turn token after its last excerpt. No message's text is ever searched, so no message can forge a boundary.

#include "chat/renderer.h"
#include "tokenizer/tokenizer.h"

namespace braid::chat {

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

class TurnFinder {
 public:
  /// `renderer` must outlive the finder.
  TurnFinder(const Renderer& renderer, Tokenizer tokenizer);

  /// The turns of the messages that are trained on, in order and without overlap. It renders the start of the chat
  /// again once for each kind of turn, and not for each turn.
  std::vector<ByteRange> trained_turns(const Conversation& chat, const Rendering& rendering) const;

  /// The chat's text, up to where the model is to write the next message.
  std::string generation_prompt(const Conversation& chat) const;

  /// The texts that end an answer, such as "<|im_end|>". That of a chat's last answer comes first.
  const std::vector<std::string>& turn_ends() const { return turn_ends_; }
  /// What the template writes between an answer and the user's next words.
  const std::string& after_answer() const { return after_answer_; }

 private:
  class Search;

  void probe_header();
  void probe_turn_ends();
  /// The first `count` messages, up to where the model is to write the next.
  std::optional<Rendering> render_prompt(const Conversation& chat, size_t count) const;
  /// The template's own text in that prompt after the last excerpt, or after the last one of `message`.
  std::string prompt_after(const Conversation& chat, size_t count, std::optional<size_t> message = {}) const;
  /// The control tokens in the template's own text, in order: added tokens, and words such as <end> or [END].
  std::vector<std::string_view> marks_in(std::string_view text) const;

  const Renderer& renderer_;
  Tokenizer tokenizer_;
  std::string header_;
  std::vector<std::string> turn_ends_;
  std::string after_answer_;
  /// As in GLM, where the model stops by writing <|user|>.
  bool ends_with_next_header_ = false;
};

}  // namespace braid::chat
