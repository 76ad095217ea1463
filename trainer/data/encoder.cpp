#include "data/encoder.h"

#include <algorithm>

namespace braid::data {
namespace {

// Merging the bytes of one word takes about 50 bytes of memory for each, and holding other text takes about 5.
constexpr size_t kLongestWord = 16 << 20;

/// Where the first run of over `kLongestWord` bytes begins that is all white space or has none.
std::optional<size_t> find_long_word(std::string_view text) {
  const auto is_space = [](char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); };
  for (size_t start = 0, end = 0; text.size() - start > kLongestWord; start = end) {
    while (end < text.size() && is_space(text[end]) == is_space(text[start])) ++end;
    if (end - start > kLongestWord) return start;
  }
  return std::nullopt;
}

std::string word_past_limit() {
  return fmt::format("a word, or a run of white space, is longer than the limit of {} MiB; break it up or remove it",
                     kLongestWord >> 20);
}

}  // namespace

Encoder::Encoder(Tokenizer tokenizer, const PrepareOptions& options, bool has_chat_template)
    : tokenizer_(std::move(tokenizer)),
      options_(options),
      parser_(options.fields, options.rules, has_chat_template, options.names_template) {}

Encoded Encoder::encode(const Rows& rows) {
  Encoded encoded;
  try {
    rows.for_each([&](std::string_view json) {
      if (!json.empty()) add_record(json, rows.holds_only_strings, encoded);
      ++encoded.rows;
    });
  } catch (const UsageError& error) {
    encoded.fault = error.what();
  }
  encoded.use = parser_.take_use();
  return encoded;
}

Encoded Encoder::encode(std::string_view text, TextPart part) {
  Encoded encoded;
  std::optional<size_t> end = find_word_past_limit(text);
  if (end) {
    encoded.fault = word_past_limit();
  } else if (end = tokenizer_.first_invalid(text); end) {
    encoded.fault = fmt::format("byte 0x{:02X} is not UTF-8; convert the file, for instance with iconv",
                                static_cast<uint8_t>(text[*end]));
  } else {
    append_tokens(text, part, encoded);
  }
  encoded.rows = std::ranges::count(text.substr(0, end.value_or(text.size())), '\n');
  return encoded;
}

// A tokenizer that can cut a word anywhere, as that of the bytes can, needs no limit.
std::optional<size_t> Encoder::find_word_past_limit(std::string_view text) const {
  constexpr size_t kProbe = 1024;
  const std::optional<size_t> start = options_.rules == Rules::Original ? std::nullopt : find_long_word(text);
  return start && tokenizer_.last_safe_cut(text.substr(*start, kProbe)) == 0 ? start : std::nullopt;
}

void Encoder::add_record(std::string_view json, bool holds_only_strings, Encoded& encoded) {
  const Record record = parser_.parse(json, holds_only_strings);
  if (record.kind == RecordKind::Pair && record.prompt.empty() && record.text.empty() &&
      options_.rules == Rules::Current) {
    ++encoded.empty_pairs;
    return;
  }
  const bool is_chat = record.kind == RecordKind::Chat;
  if (find_word_past_limit(is_chat ? json : record.text) || find_word_past_limit(record.prompt))
    throw UsageError("{}", word_past_limit());
  const size_t start = encoded.tokens.size();
  if (is_chat) {
    add_chat(record, encoded);
  } else if (record.kind == RecordKind::Pair && options_.rules == Rules::Current) {
    // The two are tokenised as one text. Each token that holds any of the completion is trained on.
    append_tokens(std::string(record.prompt).append(record.text), TextPart::First, encoded);
    encoded.trained.resize(start + tokens_within(record.prompt, std::span(encoded.tokens).subspan(start)), 0);
  } else {
    if (record.kind == RecordKind::Pair) append_tokens(record.prompt, TextPart::First, encoded);
    encoded.trained.resize(encoded.tokens.size(), 0);
    append_tokens(record.text, TextPart::First, encoded);
  }
  encoded.trained.resize(encoded.tokens.size(), 1);
  encoded.documents.push_back({record.kind, encoded.tokens.size()});
}

void Encoder::add_chat(const Record& record, Encoded& encoded) {
  if (!chat_encoder_) chat_encoder_.emplace(options_.tokenizer_files, tokenizer_, options_.date);
  const int64_t dropped = tokenizer_.dropped_bytes();
  const chat::EncodedChat chat = chat_encoder_->encode(record.chat);
  encoded.dropped_bytes += tokenizer_.dropped_bytes() - dropped;
  if (!record.chat_with_stand_ins.is_null() && chat_encoder_->encode(record.chat_with_stand_ins).text != chat.text)
    throw UsageError("the chat's text would hold Infinity or a number beyond 64 bits; write that number as a string");
  if (options_.add_bos && (chat.tokens.empty() || chat.tokens.front() != tokenizer_.begin_of_text())) {
    throw UsageError(
        "a BOS token is to begin each document, but the chat template begins this chat without one; put bos_token in "
        "the template, or do without data.add_bos (--add-bos)");
  }
  for (const std::string& notice : chat.notices) ++encoded.chat_notices[notice];
  encoded.tokens.insert(encoded.tokens.end(), chat.tokens.begin(), chat.tokens.end());
  encoded.trained.insert(encoded.trained.end(), chat.trained.begin(), chat.trained.end());
}

void Encoder::append_tokens(std::string_view text, TextPart part, Encoded& encoded) const {
  const int64_t dropped = tokenizer_.dropped_bytes();
  tokenizer_.encode(text, encoded.tokens, part);
  encoded.dropped_bytes += tokenizer_.dropped_bytes() - dropped;
}

// How many of `tokens` hold nothing but the prompt. Offsets into the prompt's own bytes would not do, as a tokenizer
// may normalise them, add a space or drop some. So the prompt is tokenised alone, and both lists are compared by the
// bytes that they stand for.
size_t Encoder::tokens_within(std::string_view prompt, std::span<const int32_t> tokens) const {
  std::vector<int32_t> alone;
  tokenizer_.encode(prompt, alone);
  auto [next, different] = std::ranges::mismatch(tokens, alone);
  std::string tail;
  for (; different != alone.end(); ++different) tail += tokenizer_.bytes_of(*different);
  for (std::string_view rest = tail; next != tokens.end() && rest.starts_with(tokenizer_.bytes_of(*next)); ++next)
    rest.remove_prefix(tokenizer_.bytes_of(*next).size());
  return next - tokens.begin();
}

}  // namespace braid::data
