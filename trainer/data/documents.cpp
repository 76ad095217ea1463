#include "data/documents.h"

#include <algorithm>

namespace braid::data {

DocumentWriter::DocumentWriter(const Tokenizer& tokenizer, const PrepareOptions& options, TokenWriter& writer,
                               Prepared& counts)
    : tokenizer_(tokenizer), writer_(writer), counts_(counts), rules_(options.rules), opening_(tokenizer.prefix()) {
  if (!options.add_bos || rules_ == Rules::Original) return;
  const std::optional<int32_t> bos = tokenizer.begin_of_text();
  if (!bos) {
    throw UsageError(
        "a BOS token is to begin each document, but the tokenizer names none; give a tokenizer whose "
        "tokenizer_config.json has a bos_token, or do without data.add_bos (--add-bos)");
  }
  if (std::ranges::count(opening_, *bos) == 0) opening_.insert(opening_.begin(), *bos);
}

void DocumentWriter::append_text(std::span<const int32_t> tokens) {
  if (!tokens.empty()) write(tokens, /*trained_on=*/true);
}

void DocumentWriter::end_text(bool is_last_input) {
  end(RecordKind::Text, is_last_input ? Ending::None : Ending::EndOfText);
}

void DocumentWriter::add_record(RecordKind kind, std::span<const int32_t> tokens, std::span<const uint8_t> trained) {
  if (kind == RecordKind::Chat) return add_chat(tokens, trained);
  size_t masked = std::ranges::find(trained, 1) - trained.begin();
  if (kind == RecordKind::Pair) {
    ++counts_.pairs;
    // With an empty prompt, the completion may bring the BOS token itself.
    if (masked == 0 && rules_ == Rules::Current && !tokens.empty() && is_in_opening(tokens[0])) masked = 1;
    const int64_t start = writer_.size();
    write(tokens.first(masked), /*trained_on=*/false);
    counts_.prompt_tokens += writer_.size() - start;
  }
  append_text(tokens.subspan(masked));
  end(kind, Ending::EndOfTextOrLine);
}

void DocumentWriter::add_chat(std::span<const int32_t> tokens, std::span<const uint8_t> trained) {
  for (size_t start = 0, end = 0; start < tokens.size(); start = end) {
    while (end < tokens.size() && trained[end] == trained[start]) ++end;
    writer_.append(tokens.subspan(start, end - start), trained[start] != 0);
  }
  writer_.end_record(RecordKind::Chat);
  const int64_t masked = std::ranges::count(trained, 0);
  counts_.prompt_tokens += masked;
  if (masked == std::ssize(tokens)) ++untrained_chats_;
  ++counts_.chats;
  ++counts_.documents;
}

void DocumentWriter::end(RecordKind kind, Ending ending) {
  write({}, /*trained_on=*/true);
  const std::optional<int32_t> end_of_text = tokenizer_.end_of_text();
  closing_ = tokenizer_.suffix();
  if (ending != Ending::None && end_of_text && closing_ != std::vector{*end_of_text}) closing_.push_back(*end_of_text);
  if (rules_ == Rules::Current && last_) std::erase(closing_, *last_);
  if (ending == Ending::EndOfTextOrLine && !end_of_text) tokenizer_.encode("\n", closing_);
  writer_.append(closing_);
  writer_.end_record(kind);
  ++counts_.documents;
  opened_ = false;
  last_.reset();
}

bool DocumentWriter::is_in_opening(int32_t token) const { return std::ranges::count(opening_, token) > 0; }

// The opening waits for the document's first token, which may be the BOS token already.
void DocumentWriter::write(std::span<const int32_t> tokens, bool trained_on) {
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
