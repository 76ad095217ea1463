#include "tokenizer/added_tokens.h"

#include "tokenizer/unicode.h"

#include <algorithm>

namespace braid::detail {
namespace {

size_t edge_key(size_t parent, char byte) { return (parent * 256) + static_cast<uint8_t>(byte); }

bool is_in_run_of_white_space(std::string_view text, size_t at) {
  const Character before = last_character(text.substr(0, at));
  return is_white_space(before.code) && (is_white_space(first_character(text.substr(at)).code) ||
                                         is_white_space(last_character(text.substr(0, at - before.bytes)).code));
}

}  // namespace

void AddedTokens::add(std::string_view text, const Token& token) {
  if (text.empty()) return;
  longest_ = std::max(longest_, text.size());
  any_strips_ |= token.strips_left || token.strips_right;
  first_bytes_.set(static_cast<uint8_t>(text.front()));
  size_t node = 0;
  for (const char byte : text) {
    node = children_.try_emplace(edge_key(node, byte), nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  if (!nodes_[node]) nodes_[node] = token;
}

AddedTokens::Match AddedTokens::longest_starting(std::string_view text) const {
  Match longest;
  for (size_t node = 0, bytes = 1; bytes <= text.size(); ++bytes) {
    const auto child = children_.find(edge_key(node, text[bytes - 1]));
    if (child == children_.end()) break;
    node = child->second;
    if (const std::optional<Token>& token = nodes_[node]) longest = {&*token, bytes};
  }
  return longest;
}

void AddedTokens::split(const Piece& piece, std::vector<int32_t>& tokens, const PieceSink& between) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  for (size_t at = 0; longest_ > 0 && at < text.size();) {
    const auto [token, bytes] =
        first_bytes_[static_cast<uint8_t>(text[at])] ? longest_starting(text.substr(at)) : Match();
    size_t start = at;
    at += token == nullptr ? 1 : bytes;
    if (token == nullptr || token->stays_text) continue;
    if (token->single_word && (is_word_character(last_character(text.substr(0, start)).code) ||
                               is_word_character(first_character(text.substr(at)).code))) {
      continue;
    }
    while (token->strips_left && start > done && is_white_space(last_character(text.substr(0, start)).code)) {
      start -= last_character(text.substr(0, start)).bytes;
    }
    if (start > done) between(piece.slice(done, start));
    tokens.push_back(token->number);
    done = at;
    while (token->strips_right && is_white_space(first_character(text.substr(done)).code)) {
      done += first_character(text.substr(done)).bytes;
    }
  }
  if (done < text.size()) between(piece.slice(done, text.size()));
}

bool AddedTokens::near(std::string_view text, size_t at) const {
  if (longest_ == 0) return false;
  if (at + longest_ + 2 > text.size() || (any_strips_ && is_in_run_of_white_space(text, at))) return true;
  for (size_t start = at - std::min(at, longest_ + 1); start <= at + 1; ++start) {
    const Match match = longest_starting(text.substr(start));
    if (match.token != nullptr && start + match.bytes + 1 >= at) return true;
  }
  return false;
}

}  // namespace braid::detail
