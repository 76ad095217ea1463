#pragma once

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/normalizer.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/token_cache.h"

namespace braid::detail {

/// The stages of a tokenizer.json that turn text into tokens. `encode` runs them in this order.
struct Encoder {
  /// `added_tokens` is `added_tokens_of` the definition. If it `splits_special` tokens, those are encoded as text.
  Encoder(const nlohmann::json& definition, const nlohmann::json& added_tokens, bool splits_special);

  /// `continues` is whether an earlier part of the document came before `text`, which `first_invalid` must accept.
  void encode(std::string_view text, bool continues, std::vector<int32_t>& tokens);

  /// Where `text` stops being UTF-8, if it does and a stage needs characters.
  std::optional<size_t> first_invalid(std::string_view text) const;
  bool takes_any_bytes() const { return normalizer.empty() && pre_tokenizer.takes_any_bytes(); }

  AddedTokens raw_tokens;
  Normalizer normalizer;
  AddedTokens normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe model;

 private:
  void encode_words(const Piece& piece, std::vector<int32_t>& tokens);
  void encode_spans(const Piece& piece, std::vector<int32_t>& tokens);

  TokenCache spans_;
};

/// `Tokenizer::last_safe_cut`, in cuts.cpp.
size_t last_safe_cut(Encoder& encoder, std::string_view text, bool continues);

}  // namespace braid::detail
