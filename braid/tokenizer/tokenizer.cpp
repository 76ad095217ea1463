#include <braid/base/error.h>
#include <braid/base/json.h>
#include <braid/tokenizer/added_tokens.h>
#include <braid/tokenizer/bpe.h>
#include <braid/tokenizer/splitter.h>
#include <braid/tokenizer/tokenizer.h>
#include <braid/tokenizer/unicode.h>

#include <algorithm>

namespace braid {
namespace {

using Json = nlohmann::json;

// Whether the normalizer is NFC, and not nothing.
bool composes(const Json& normalizer) {
  if (normalizer.is_null()) return false;
  const std::string type = normalizer.at("type");
  if (type == "Sequence") return std::ranges::count_if(normalizer.at("normalizers"), composes) > 0;
  if (type != "NFC") throw UsageError("its normalizer is {}, and braid has only NFC", type);
  return true;
}

bool is_ascii_letter(char byte) { return (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'; }

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const Json& json)
      : bpe(json.at("model")),
        normalizes(composes(json.value("normalizer", Json()))),
        splitter(json.value("pre_tokenizer", Json())),
        texts(bpe.texts()) {
    for (const Json& token : json.value("added_tokens", Json::array())) add_token(token);
    read_post_processor(json.value("post_processor", Json()));
    if (const Json decoder = json.value("decoder", Json()); !decoder.is_null() && decoder.at("type") != "ByteLevel") {
      throw UsageError("its decoder is {}, and braid has only ByteLevel", decoder.at("type").get<std::string>());
    }
  }

  void add_token(const Json& token) {
    const int32_t number = detail::token_number(token.at("id"));
    texts.resize(std::max<size_t>(texts.size(), number + 1));
    const std::string& text = texts[number] = token.at("content");
    const bool late = token.value("normalized", false);
    (late ? after_normalizing : before_normalizing)
        .add({late && normalizes ? detail::composed(text) : text, number, token.value("single_word", false),
              token.value("lstrip", false), token.value("rstrip", false)});
  }

  void read_post_processor(const Json& processor) {
    const std::string type = processor.is_null() ? "ByteLevel" : processor.at("type");
    if (type == "Sequence") {
      for (const Json& part : processor.at("processors")) read_post_processor(part);
    } else if (type == "TemplateProcessing") {
      std::vector<int32_t>* side = &prefix;
      for (const Json& piece : processor.at("single")) {
        if (piece.contains("Sequence")) {
          side = &suffix;
          continue;
        }
        const std::string name = piece.at("SpecialToken").at("id");
        for (const Json& number : processor.at("special_tokens").at(name).at("ids"))
          side->push_back(detail::token_number(number));
      }
    } else if (type != "ByteLevel") {
      throw UsageError("its post_processor is {}, and braid has only ByteLevel and TemplateProcessing", type);
    }
  }

  void find_end_of_text(const TokenizerFiles& files) {
    std::vector<std::string> names;
    for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
      if (!files.contains(file)) continue;
      const Json token = detail::parse_json_object(files.at(file), file)["eos_token"];
      if (!token.is_null()) names.push_back(token.is_string() ? token : token.at("content"));
    }
    names.insert(names.end(), {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"});
    const auto found = std::ranges::find_first_of(names, texts);
    if (found != names.end()) end_of_text = static_cast<int32_t>(std::ranges::find(texts, *found) - texts.begin());
  }

  detail::Bpe bpe;
  bool normalizes;
  detail::Splitter splitter;
  std::vector<std::string> texts;
  detail::AddedTokens before_normalizing;
  detail::AddedTokens after_normalizing;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  std::optional<int32_t> end_of_text;
};

Tokenizer::Tokenizer(const TokenizerFiles& files, const std::filesystem::path& origin) {
  const Json json = detail::parse_json_object(files.at(kTokenizerFile), origin);
  try {
    parts_ = std::make_shared<Parts>(json);
    parts_->find_end_of_text(files);
  } catch (const UsageError& error) {
    throw UsageError("cannot use the tokenizer '{}': {}. Tokenise the text elsewhere, into a 1-D .npy file",
                     origin.string(), error.what());
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw UsageError("'{}' is not a tokenizer.json:{}", origin.string(), message.substr(message.find(']') + 1));
  }
}

int64_t Tokenizer::size() const { return std::ssize(parts_->texts); }
const std::vector<int32_t>& Tokenizer::prefix() const { return parts_->prefix; }
const std::vector<int32_t>& Tokenizer::suffix() const { return parts_->suffix; }
std::optional<int32_t> Tokenizer::end_of_text() const { return parts_->end_of_text; }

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

// In the patterns of byte-level tokenizers, a word ends before a space that is followed by a letter, and after a line
// end that stands alone before a letter.
size_t Tokenizer::last_safe_cut(std::string_view text) const {
  const Parts& parts = *parts_;
  const bool has_words = parts.splitter.has_patterns();
  if (!has_words && (parts.bpe.has_merges() || parts.normalizes || parts.splitter.adds_spaces())) return 0;
  constexpr size_t kLongestCharacter = 4;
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

}  // namespace braid
