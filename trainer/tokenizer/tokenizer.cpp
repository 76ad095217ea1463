#include "tokenizer/tokenizer.h"

#include <braid/error.h>

#include "support/json.h"
#include "tokenizer/companions.h"
#include "tokenizer/decoder.h"
#include "tokenizer/encoder.h"
#include "tokenizer/unicode.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>

namespace braid {
namespace {

using Json = nlohmann::json;

/// Calls `use`, and adds the tokenizer's file and a way out to a UsageError.
template <typename Use>
auto naming_tokenizer(const std::filesystem::path& origin, const Use& use) {
  try {
    return use();
  } catch (const UsageError& error) {
    throw UsageError("cannot use the tokenizer '{}': {}. Tokenise the text elsewhere, into a 1-D .npy file",
                     origin.string(), error.what());
  }
}

/// Undoes the ways in which a tokenizer's steps spell text.
class Unspeller {
 public:
  explicit Unspeller(const Json& definition)
      : falls_back_(definition.at("model").value("byte_fallback", Json()) == true) {
    for (const Json& step : detail::steps_of(definition, "normalizer")) {
      if (step["type"] == "Replace" && step["pattern"].value("String", "") == " ") add_space(step["content"]);
    }
    for (const Json& step : detail::steps_of(definition, "pre_tokenizer")) {
      if (step["type"] == "Metaspace") add_space(step["replacement"]);
      is_byte_level_ |= step["type"] == "ByteLevel";
    }
  }

  std::string bytes_of(std::string_view spelling, bool is_added) const {
    if (const std::optional<char> byte = falls_back_ ? detail::fallback_byte(spelling) : std::nullopt) return {*byte};
    const auto bytes = is_byte_level_ && !is_added ? detail::spelled_bytes(spelling) : std::nullopt;
    detail::EditedPiece text({bytes ? *bytes : spelling});
    for (const detail::Pattern& space : spaces_) text.replace(space, " ");
    return std::string(text.view().text);
  }

 private:
  void add_space(const std::string& spelling) {
    if (!spelling.empty()) spaces_.push_back(detail::Pattern::literal(spelling));
  }

  bool falls_back_;
  bool is_byte_level_ = false;
  std::vector<detail::Pattern> spaces_;
};

}  // namespace

struct Tokenizer::Parts {
  Parts(const Json& definition, const Json& added_tokens, const TokenizerFiles& files, std::filesystem::path file)
      : origin(std::move(file)),
        encoder(definition, added_tokens, detail::splits_special_tokens(files)),
        decoder(detail::steps_of(definition, "decoder")),
        frame(detail::frame_of(definition)),
        spellings(encoder.model.spellings()) {
    for (const Json& step : detail::steps_of(definition, "post_processor")) {
      if (const std::string type = step.at("type"); type != "ByteLevel" && type != "TemplateProcessing")
        detail::refuse_choice("post_processor", type, "ByteLevel and TemplateProcessing");
    }
    for (const Json& token : added_tokens) {
      const int32_t number = detail::token_number(token["id"]);
      added.insert(number);
      spellings.resize(std::max<size_t>(spellings.size(), number + 1));
      spellings[number] = token["content"];
    }
    const Unspeller unspeller(definition);
    for (int32_t token = 0; token < std::ssize(spellings); ++token)
      bytes.push_back(unspeller.bytes_of(encoder.model.without_affixes(spellings[token]), added.contains(token)));

    begin_of_text = find(detail::token_for_role(files, "bos_token"));
    end_of_text = find(detail::token_for_role(files, "eos_token"));
    for (const char* usual : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}) {
      if (!end_of_text) end_of_text = find(usual);
    }
  }

  /// The token with that text. An added one comes first, as it does in encoding.
  std::optional<int32_t> find(const std::optional<std::string>& text) const {
    if (!text || text->empty()) return std::nullopt;
    for (const int32_t number : added) {
      if (spellings[number] == *text) return number;
    }
    const auto found = std::ranges::find(bytes, *text);
    return found == bytes.end() ? std::nullopt : std::optional(static_cast<int32_t>(found - bytes.begin()));
  }

  std::filesystem::path origin;
  detail::Encoder encoder;  // It never encodes: each thread works on a copy.
  detail::Decoder decoder;
  detail::Frame frame;
  std::vector<std::string> spellings;
  std::vector<std::string> bytes;
  std::set<int32_t> added;
  std::optional<int32_t> begin_of_text;
  std::optional<int32_t> end_of_text;
};

Tokenizer::Tokenizer(const TokenizerFiles& files, const std::filesystem::path& origin) {
  if (!files.contains(kTokenizerFile)) {
    throw UsageError(
        "the tokenizer of '{}' consists of {}, but braid reads only a tokenizer.json; give it one as data.tokenizer or "
        "--tokenizer. transformers writes it: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)",
        (origin.filename() == kTokenizerFile ? origin.parent_path() : origin).string(),
        fmt::join(std::views::keys(files), ", "));
  }
  const Json definition = detail::parse_json_object(files.at(kTokenizerFile), origin);
  parts_ = detail::naming_file(origin, [&] {
    return naming_tokenizer(origin, [&] {
      return std::make_shared<Parts>(definition, detail::added_tokens_of(definition), files, origin);
    });
  });
  encoder_ = std::make_shared<detail::Encoder>(parts_->encoder);
}

Tokenizer::Tokenizer(std::shared_ptr<const Parts> parts, std::shared_ptr<detail::Encoder> encoder)
    : parts_(std::move(parts)), encoder_(std::move(encoder)) {}

Tokenizer Tokenizer::for_another_thread() const { return {parts_, std::make_shared<detail::Encoder>(parts_->encoder)}; }

int64_t Tokenizer::size() const { return std::ssize(parts_->spellings); }
int64_t Tokenizer::dropped_bytes() const { return encoder_->model.dropped_bytes; }
const std::vector<int32_t>& Tokenizer::prefix() const { return parts_->frame.prefix; }
const std::vector<int32_t>& Tokenizer::suffix() const { return parts_->frame.suffix; }
std::optional<int32_t> Tokenizer::begin_of_text() const { return parts_->begin_of_text; }
std::optional<int32_t> Tokenizer::end_of_text() const { return parts_->end_of_text; }

bool Tokenizer::is_added(int64_t token) const {
  return token >= 0 && token < size() && parts_->added.contains(static_cast<int32_t>(token));
}

std::string_view Tokenizer::spelling(int64_t token) const {
  return token >= 0 && token < size() ? parts_->spellings[token] : std::string_view();
}

std::string_view Tokenizer::bytes_of(int64_t token) const {
  return token >= 0 && token < size() ? parts_->bytes[token] : std::string_view();
}

std::optional<size_t> Tokenizer::first_invalid(std::string_view text) const { return encoder_->first_invalid(text); }

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& tokens, TextPart part) const {
  if (const auto at = first_invalid(text)) throw UsageError("the text is not UTF-8 at byte {}", *at);
  naming_tokenizer(parts_->origin, [&] { encoder_->encode(text, part == TextPart::Later, tokens); });
}

size_t Tokenizer::last_safe_cut(std::string_view text, TextPart part) const {
  return naming_tokenizer(parts_->origin,
                          [&] { return detail::last_safe_cut(*encoder_, text, part == TextPart::Later); });
}

DecodeStream::DecodeStream(Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)), decoder_(std::make_unique<detail::Decoder>(tokenizer_.parts_->decoder)) {}
DecodeStream::DecodeStream(DecodeStream&&) noexcept = default;
DecodeStream& DecodeStream::operator=(DecodeStream&&) noexcept = default;
DecodeStream::~DecodeStream() = default;

std::string DecodeStream::add(int64_t token) {
  const std::string spelling(decoder_->has_steps() ? tokenizer_.spelling(token) : tokenizer_.bytes_of(token));
  return spelling.empty() ? "" : decoder_->add({spelling}, /*is_last=*/false);
}

std::string DecodeStream::finish() { return decoder_->add({}, /*is_last=*/true); }

}  // namespace braid
