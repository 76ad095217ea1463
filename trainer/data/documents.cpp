#include "data/documents.h"

#include <algorithm>

namespace braid::data {

DocumentEncoder::DocumentEncoder(const Tokenizer& tokenizer, const PrepareOptions& options, TokenWriter& writer)
    : tokenizer_(tokenizer), writer_(writer), rules_(options.rules), opening_(tokenizer.prefix()) {
  if (!options.add_bos || rules_ == Rules::Original) return;
  const std::optional<int32_t> bos = tokenizer.begin_of_text();
  if (!bos) {
    throw UsageError(
        "a BOS token is to begin each document, but the tokenizer names none; give a tokenizer whose "
        "tokenizer_config.json has a bos_token, or do without data.add_bos (--add-bos)");
  }
  if (std::ranges::count(opening_, *bos) == 0) opening_.insert(opening_.begin(), *bos);
}

void DocumentEncoder::begin() {
  opened_ = false;
  last_.reset();
}

void DocumentEncoder::append(std::string_view text, TextPart part) {
  tokens_.clear();
  encode(text, part);
  if (!tokens_.empty()) write(tokens_, /*trained_on=*/true);
}

void DocumentEncoder::append_pair(std::string_view prompt, std::string_view completion) {
  tokens_.clear();
  size_t masked = 0;
  if (rules_ == Rules::Original) {
    encode(prompt);
    masked = tokens_.size();
    encode(completion);
  } else {
    encode(std::string(prompt).append(completion));
    masked = tokens_within(prompt);
  }
  const int64_t start = writer_.size();
  // With an empty prompt, the completion may bring the BOS token itself.
  if (masked == 0 && rules_ == Rules::Current && !tokens_.empty() && is_in_opening(tokens_[0])) masked = 1;
  write(std::span(tokens_).first(masked), /*trained_on=*/false);
  prompt_tokens_ += writer_.size() - start;
  write(std::span(tokens_).subspan(masked), /*trained_on=*/true);
}

void DocumentEncoder::end(Ending ending) {
  write({}, /*trained_on=*/true);
  const std::optional<int32_t> end_of_text = tokenizer_.end_of_text();
  tokens_ = tokenizer_.suffix();
  if (ending != Ending::None && end_of_text && tokens_ != std::vector{*end_of_text}) tokens_.push_back(*end_of_text);
  if (rules_ == Rules::Current && last_) std::erase(tokens_, *last_);
  if (ending == Ending::EndOfTextOrLine && !end_of_text) tokenizer_.encode("\n", tokens_);
  writer_.append(tokens_);
}

bool DocumentEncoder::is_in_opening(int32_t token) const { return std::ranges::count(opening_, token) > 0; }

void DocumentEncoder::encode(std::string_view text, TextPart part) {
  const int64_t before = tokenizer_.dropped_bytes();
  tokenizer_.encode(text, tokens_, part);
  dropped_bytes_ += tokenizer_.dropped_bytes() - before;
}

// How many of `tokens_` hold nothing but the prompt. Offsets into the prompt's own bytes would not do, as a tokenizer
// may normalise them, add a space or drop some. So the prompt is tokenised alone, and both lists are compared by the
// bytes that they stand for.
size_t DocumentEncoder::tokens_within(std::string_view prompt) const {
  std::vector<int32_t> alone;
  tokenizer_.encode(prompt, alone);
  auto [next, different] = std::ranges::mismatch(tokens_, alone);
  std::string tail;
  for (; different != alone.end(); ++different) tail += tokenizer_.bytes_of(*different);
  for (std::string_view rest = tail; next != tokens_.end() && rest.starts_with(tokenizer_.bytes_of(*next)); ++next)
    rest.remove_prefix(tokenizer_.bytes_of(*next).size());
  return next - tokens_.begin();
}

// The opening waits for the document's first token, which may be the BOS token already.
void DocumentEncoder::write(std::span<const int32_t> tokens, bool trained_on) {
  if (!std::exchange(opened_, true) && !opening_.empty()) {
    writer_.append(opening_, trained_on);
    if (rules_ == Rules::Current && !tokens.empty() && is_in_opening(tokens.front())) tokens = tokens.subspan(1);
  }
  writer_.append(tokens, trained_on);
  if (!trained_on) return;
  const auto is_white_space = [this](int32_t token) {
    return tokenizer_.bytes_of(token).find_first_not_of(" \t\r\n") == std::string_view::npos &&
           token != tokenizer_.end_of_text();
  };
  while (!tokens.empty() && is_white_space(tokens.back())) tokens = tokens.first(tokens.size() - 1);
  if (!tokens.empty()) last_ = tokens.back();
}

}  // namespace braid::data
