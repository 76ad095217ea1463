#pragma once

#include "data/prepare.h"
#include "data/tokens.h"
#include "job/run_cache.h"

namespace braid::train {

/// The tokens of some input files, every one of which has been checked against the model's vocabulary.
struct TokenSet {
  data::Tokens tokens;
  data::Tokens::Digest digest;
  std::vector<int64_t> ends;  ///< The number of tokens after each input.
  std::vector<std::string> notices;
};

/// Whether two tokenizers have the same tokens under the same numbers, whatever they put around a document.
bool same_vocabulary(const TokenizerFiles& one, const TokenizerFiles& other);

/// Opens token files. They are read only if the cache lacks their digest.
TokenSet open_token_files(const std::vector<std::filesystem::path>& files, int64_t vocabulary, data::Rules rules,
                          RunCache& cache);

/// Tokenises text into the cache, unless the cache has the tokens of those contents and options. `role` begins the name
/// of the token file, and `make_tokenizer` is called only if there is text to tokenise.
TokenSet tokenise_text(const std::string& role, const std::vector<data::Input>& inputs,
                       const data::PrepareOptions& options, const std::function<Tokenizer()>& make_tokenizer,
                       RunCache& cache);

}  // namespace braid::train
