#include "tokenizer/tokenizer.h"

#include <braid/error.h>

#include "support/json.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/companions.h"
#include "tokenizer/splitter.h"
#include "tokenizer/unicode.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <span>

namespace braid {
namespace {

using Json = nlohmann::json;

/// Whether the component `key` has any steps. Throws a UsageError for one whose type is not `allowed`.
bool has_only(const Json& definition, const char* key, const std::vector<std::string>& allowed) {
  const std::vector<Json> steps = detail::steps_of(definition, key);
  for (const Json& step : steps) {
    const std::string type = step.at("type");
    if (std::ranges::count(allowed, type) == 0)
      throw UsageError("its {} is {}, and braid has only {}", key, type, fmt::join(allowed, " and "));
  }
  return !steps.empty();
}

constexpr size_t kLongestCharacter = 4;

bool is_ascii_letter(char byte) { return (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'; }

}  // namespace

struct Tokenizer::Parts {
  Parts(const Json& json, const TokenizerFiles& files)
      : bpe(json.at("model")),
        normalizes(has_only(json, "normalizer", {"NFC"})),
        splitter(detail::steps_of(json, "pre_tokenizer")),
        texts(bpe.texts()),
        frame(detail::frame_of(json)) {
    has_only(json, "post_processor", {"ByteLevel", "TemplateProcessing"});
    has_only(json, "decoder", {"ByteLevel"});
    const bool splits_special = detail::splits_special_tokens(files);
    for (const Json& token : detail::added_tokens_of(json)) add_token(token, splits_special);
    begin_of_text = find(detail::token_for_role(files, "bos_token"));
    end_of_text = find(detail::token_for_role(files, "eos_token"));
    for (const char* usual : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}) {
      if (!end_of_text) end_of_text = find(usual);
    }
  }

  void add_token(const Json& token, bool splits_special) {
    const int32_t number = detail::token_number(token["id"]);
    added.insert(number);
    texts.resize(std::max<size_t>(texts.size(), number + 1));
    const std::string& text = texts[number] = token["content"];
    const bool late = token["normalized"];
    (late ? after_normalizing : before_normalizing)
        .add({late && normalizes ? detail::composed(text) : text, number, token["single_word"], token["lstrip"],
              token["rstrip"], splits_special && token["special"] == true});
  }

  /// The token with that text. An added one comes first, as it does in encoding.
  std::optional<int32_t> find(const std::optional<std::string>& text) const {
    if (!text || text->empty()) return std::nullopt;
    for (const int32_t number : added) {
      if (texts[number] == *text) return number;
    }
    const auto found = std::ranges::find(texts, *text);
    return found == texts.end() ? std::nullopt : std::optional(static_cast<int32_t>(found - texts.begin()));
  }

  detail::Bpe bpe;
  bool normalizes;
  detail::Splitter splitter;
  std::vector<std::string> texts;
  detail::Frame frame;
  std::set<int32_t> added;
  detail::AddedTokens before_normalizing;
  detail::AddedTokens after_normalizing;
  std::optional<int32_t> begin_of_text;
  std::optional<int32_t> end_of_text;
};

Tokenizer::Tokenizer(const TokenizerFiles& files, const std::filesystem::path& origin) {
  if (!files.contains(kTokenizerFile)) {
    throw UsageError(
        "the tokenizer of '{}' consists of {}, but braid reads only a tokenizer.json; set data.tokenizer to one. "
        "transformers writes it: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)",
        (origin.filename() == kTokenizerFile ? origin.parent_path() : origin).string(),
        fmt::join(std::views::keys(files), ", "));
  }
  const Json json = detail::parse_json_object(files.at(kTokenizerFile), origin);
  parts_ = detail::naming_file(origin, [&] {
    try {
      return std::make_shared<Parts>(json, files);
    } catch (const UsageError& error) {
      throw UsageError("cannot use the tokenizer '{}': {}. Tokenise the text elsewhere, into a 1-D .npy file",
                       origin.string(), error.what());
    }
  });
}

int64_t Tokenizer::size() const { return std::ssize(parts_->texts); }
int64_t Tokenizer::dropped_bytes() const { return parts_->bpe.dropped_bytes; }
const std::vector<int32_t>& Tokenizer::prefix() const { return parts_->frame.prefix; }
const std::vector<int32_t>& Tokenizer::suffix() const { return parts_->frame.suffix; }
std::optional<int32_t> Tokenizer::begin_of_text() const { return parts_->begin_of_text; }
std::optional<int32_t> Tokenizer::end_of_text() const { return parts_->end_of_text; }

bool Tokenizer::is_added(int64_t token) const {
  return token >= 0 && token < size() && parts_->added.contains(static_cast<int32_t>(token));
}

std::string_view Tokenizer::decode(int64_t token) const {
  return token >= 0 && token < size() ? parts_->texts[token] : std::string_view();
}

std::optional<size_t> Tokenizer::first_invalid(std::string_view text) const {
  return parts_->normalizes || parts_->splitter.has_patterns() ? detail::first_invalid_utf8(text) : std::nullopt;
}

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& tokens) const {
  if (const auto at = first_invalid(text)) throw UsageError("the text is not UTF-8 at byte {}", *at);
  Parts& parts = *parts_;
  const detail::Splitter::Sink encode_word = [&](std::string_view word) { parts.bpe.encode(word, tokens); };
  parts.before_normalizing.split(text, tokens, [&](std::string_view piece) {
    const std::string normal = parts.normalizes ? detail::composed(piece) : "";
    parts.after_normalizing.split(parts.normalizes ? normal : piece, tokens,
                                  [&](std::string_view plain) { parts.splitter.split(plain, encode_word); });
  });
}

// Most tokenizers say by their steps alone where a text can be cut: between bytes if no token joins any, and between
// words if their pattern is a usual one. For the others, a cut is tried out.
size_t Tokenizer::last_safe_cut(std::string_view text) const {
  const Parts& parts = *parts_;
  const bool has_words = parts.splitter.cuts_usual_words();
  if (!has_words &&
      (parts.splitter.has_patterns() || parts.bpe.joins_bytes() || parts.normalizes || parts.splitter.adds_spaces()))
    return last_tested_cut(text);
  for (size_t at = text.size() - std::min(text.size(), kLongestCharacter); at > 1; --at) {
    const bool between_words = text[at] == ' ' && is_ascii_letter(text[at - 1]) && is_ascii_letter(text[at + 1]);
    const bool between_lines = text[at - 1] == '\n' && !parts.splitter.adds_spaces() &&
                               detail::is_word_character(detail::first_character(text.substr(at)).code) &&
                               !detail::is_white_space(detail::last_character(text.substr(0, at - 1)).code);
    if ((!has_words || between_words || between_lines) && !parts.before_normalizing.near(text, at) &&
        !parts.after_normalizing.near(text, at)) {
      return at;
    }
  }
  return 0;
}

// Tries the places that lie just over kLookAhead bytes before the end. A cut holds if the two parts, encoded apart,
// give the tokens of the whole. The right part is the short one, so it is compared first.
size_t Tokenizer::last_tested_cut(std::string_view text) const {
  constexpr size_t kLookAhead = 64 << 10;
  constexpr size_t kMostTries = 256;
  if (text.size() < 2 * kLookAhead) return 0;
  if (const auto invalid = first_invalid(text)) {
    if (*invalid + kLongestCharacter <= text.size()) return text.size();  // No continuation can make it UTF-8.
    text = text.substr(0, *invalid);
  }
  const auto encoded = [this](std::string_view part) {
    std::vector<int32_t> tokens;
    const int64_t dropped = dropped_bytes();
    encode(part, tokens);
    parts_->bpe.dropped_bytes = dropped;
    return tokens;
  };
  const std::vector<int32_t> whole = encoded(text);
  for (size_t cut = text.size() - kLookAhead, tries = 0; tries < kMostTries; --cut, ++tries) {
    if ((text[cut] & 0xC0) == 0x80) continue;  // Inside a character.
    const std::vector<int32_t> right = encoded(text.substr(cut));
    if (right.size() > whole.size() || !std::ranges::equal(right, std::span(whole).last(right.size()))) continue;
    if (std::ranges::equal(encoded(text.substr(0, cut)), std::span(whole).first(whole.size() - right.size())))
      return cut;
    tries += kMostTries / 8;  // The left part costs as much as many right parts.
  }
  return 0;
}

}  // namespace braid
