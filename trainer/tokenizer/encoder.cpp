#include "tokenizer/encoder.h"

#include "tokenizer/definition.h"
#include "tokenizer/unicode.h"

namespace braid::detail {

Encoder::Encoder(const nlohmann::json& definition, const nlohmann::json& added_tokens, bool splits_special)
    : normalizer(steps_of(definition, "normalizer")),
      pre_tokenizer(steps_of(definition, "pre_tokenizer")),
      model(definition.at("model"), pre_tokenizer.gives_bytes()) {
  // Where two tokens are normalised to the same text, a special one comes first.
  for (const bool special : {true, false}) {
    for (const nlohmann::json& entry : added_tokens) {
      if (entry["special"] != special) continue;
      const std::string content = entry["content"];
      const AddedTokens::Token token{token_number(entry["id"]), entry["single_word"], entry["lstrip"], entry["rstrip"],
                                     splits_special && special};
      if (entry["normalized"] == true) {
        normalized_tokens.add(normalizer.apply({content}).view().text, token);
      } else {
        raw_tokens.add(content, token);
      }
    }
  }
}

std::optional<size_t> Encoder::first_invalid(std::string_view text) const {
  return takes_any_bytes() ? std::nullopt : first_invalid_utf8(text);
}

void Encoder::encode(std::string_view text, bool continues, std::vector<int32_t>& tokens) {
  const PieceSink encode_plain = [&](const Piece& plain) {
    pre_tokenizer.has_word_pattern() ? encode_spans(plain, tokens) : encode_words(plain, tokens);
  };
  raw_tokens.split({text, continues ? 0 : first_character(text).bytes, continues}, tokens, [&](const Piece& piece) {
    if (normalizer.empty()) return normalized_tokens.split(piece, tokens, encode_plain);
    normalized_tokens.split(normalizer.apply(piece).view(), tokens, encode_plain);
  });
}

void Encoder::encode_words(const Piece& piece, std::vector<int32_t>& tokens) {
  pre_tokenizer.split(piece, [&](const Piece& word) { model.encode(word.text, tokens); });
}

// A regular expression costs far more than a look-up. Under a word pattern, the text between two boundaries has the
// same tokens wherever it stands, and most such spans have been seen before.
void Encoder::encode_spans(const Piece& piece, std::vector<int32_t>& tokens) {
  for (size_t start = 0, end = 0; start < piece.text.size(); start = end) {
    end = pre_tokenizer.next_word_boundary(piece.text, start);
    const Piece span = piece.slice(start, end);
    const bool is_ordinary = span.leading_bytes == 0 && !span.continues;
    if (const std::vector<int32_t>* known = is_ordinary ? spans_.find(span.text) : nullptr) {
      for (const int32_t token : *known) tokens.push_back(token);
      continue;
    }
    const size_t first = tokens.size();
    const int64_t dropped = model.dropped_bytes;
    encode_words(span, tokens);
    if (is_ordinary && model.dropped_bytes == dropped) spans_.add(span.text, std::span(tokens).subspan(first));
  }
}

}  // namespace braid::detail
