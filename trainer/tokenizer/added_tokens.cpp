#include "tokenizer/added_tokens.h"

#include "tokenizer/unicode.h"

#include <algorithm>

namespace braid::detail {

void AddedTokens::add(Token token) {
  if (token.text.empty()) return;
  longest_ = std::max(longest_, token.text.size());
  std::vector<Token>& alike = by_first_byte_[static_cast<uint8_t>(token.text.front())];
  const auto shorter =
      std::ranges::find_if(alike, [&](const Token& other) { return other.text.size() < token.text.size(); });
  alike.insert(shorter, std::move(token));
}

const AddedTokens::Token* AddedTokens::starting(std::string_view text) const {
  for (const Token& token : by_first_byte_[static_cast<uint8_t>(text.front())]) {
    if (text.starts_with(token.text)) return &token;
  }
  return nullptr;
}

void AddedTokens::split(std::string_view text, std::vector<int32_t>& tokens,
                        const std::function<void(std::string_view)>& between) const {
  size_t done = 0;
  for (size_t at = 0; longest_ > 0 && at < text.size();) {
    const Token* token = starting(text.substr(at));
    size_t start = at;
    at += token == nullptr ? 1 : token->text.size();
    if (token == nullptr || token->stays_text) continue;
    if (token->single_word && (is_word_character(last_character(text.substr(0, start)).code) ||
                               is_word_character(first_character(text.substr(at)).code))) {
      continue;
    }
    while (token->strips_left && start > done && is_white_space(last_character(text.substr(0, start)).code)) {
      start -= last_character(text.substr(0, start)).bytes;
    }
    if (start > done) between(text.substr(done, start - done));
    tokens.push_back(token->number);
    done = at;
    while (token->strips_right && is_white_space(first_character(text.substr(done)).code)) {
      done += first_character(text.substr(done)).bytes;
    }
  }
  between(text.substr(done));
}

bool AddedTokens::near(std::string_view text, size_t at) const {
  if (longest_ == 0) return false;
  if (at + longest_ + 2 > text.size()) return true;
  for (size_t start = at - std::min(at, longest_ + 1); start <= at + 1; ++start) {
    const Token* token = starting(text.substr(start));
    if (token != nullptr && start + token->text.size() + 1 >= at) return true;
  }
  return false;
}

}  // namespace braid::detail
