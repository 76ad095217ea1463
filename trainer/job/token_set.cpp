#include "job/token_set.h"

#include <braid/error.h>

#include "support/checksum.h"
#include "support/json.h"

#include <optional>

namespace braid::train {
namespace {

namespace fs = std::filesystem;

/// Text is tokenised for no model in particular.
constexpr int64_t kAnyVocabulary = INT32_MAX;

/// A name that changes with whatever the token file depends on, and not with the paths of its inputs.
std::string token_file_name(const std::string& role, const std::vector<data::Input>& inputs,
                            const data::PrepareOptions& options, RunCache& cache) {
  detail::Checksum facts;
  facts.add(fmt::format("{:?}{:?}{:?} {} {} {} {} {}", options.fields.text, options.fields.prompt,
                        options.fields.completion, options.fields.names_text, options.fields.names_pair,
                        options.require_fields, options.add_bos, static_cast<int>(options.rules)));
  facts.add(braid::to_json(options.tokenizer_files));
  if (options.names_template) facts.add("with a named template");
  if (chat::uses_date(options.tokenizer_files)) facts.add(options.date);
  fs::perms readers = fs::perms::group_read | fs::perms::others_read;
  for (const data::Input& input : inputs) {
    facts.add(fmt::format(" {} {}", static_cast<int>(input.kind), cache.checksum_of(input.path)));
    readers &= status(input.path).permissions();
  }
  facts.add(fmt::format(" {}", static_cast<int>(readers)));
  return fmt::format("{}-{}.npy", role, facts.text());
}

/// The cache's token file, unless it has gone or been changed since it was made.
std::optional<TokenSet> open_if_intact(const std::string& name, RunCache& cache) {
  const nlohmann::json made = cache.find_tokens(name);
  if (made.is_null()) return std::nullopt;
  try {
    TokenSet set = open_token_files({cache.token_file(name)}, kAnyVocabulary, data::Rules::Current, cache);
    if (set.digest.checksum != made.at("checksum").get<std::string>()) return std::nullopt;
    made.at("ends").get_to(set.ends);
    made.at("notices").get_to(set.notices);
    return set;
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

}  // namespace

bool same_vocabulary(const TokenizerFiles& one, const TokenizerFiles& other) {
  const auto digest = [](const TokenizerFiles& files) {
    if (!files.contains(kTokenizerFile)) return tokenizer_digest(files);
    nlohmann::json tokenizer = detail::parse_json_object(files.at(kTokenizerFile), kTokenizerFile);
    tokenizer["post_processor"] = nullptr;
    return tokenizer_digest({{kTokenizerFile, tokenizer.dump()}});
  };
  return one == other || digest(one) == digest(other);
}

TokenSet open_token_files(const std::vector<fs::path>& files, int64_t vocabulary, data::Rules rules, RunCache& cache) {
  const data::Tokens tokens(files, vocabulary, rules);
  const nlohmann::json known = cache.remember(fmt::format("digest {}", static_cast<int>(rules)), tokens.files(), [&] {
    const data::Tokens::Digest digest = tokens.digest();
    return nlohmann::json::array({digest.checksum, digest.largest});
  });
  const data::Tokens::Digest digest{known.at(0), known.at(1)};
  // The digest may have been made for a larger vocabulary. Reading again finds the token, and throws.
  if (digest.largest >= vocabulary) tokens.digest();
  return {tokens, digest, tokens.ends()};
}

TokenSet tokenise_text(const std::string& role, const std::vector<data::Input>& inputs,
                       const data::PrepareOptions& options, const std::function<Tokenizer()>& make_tokenizer,
                       RunCache& cache) {
  const std::string name = token_file_name(role, inputs, options, cache);
  if (std::optional<TokenSet> cached = open_if_intact(name, cache)) return std::move(*cached);

  cache.make_tokens(name, [&] {
    const data::Prepared prepared = data::prepare(inputs, make_tokenizer(), options, cache.token_file(name));
    // `prepare` watches each file only while it reads that one.
    if (token_file_name(role, inputs, options, cache) != name)
      throw Error("a file changed between its hashing and its tokenising; run the job again once the data is complete");
    const TokenSet set = open_token_files({cache.token_file(name)}, kAnyVocabulary, data::Rules::Current, cache);
    return nlohmann::json{{"checksum", set.digest.checksum}, {"ends", prepared.ends}, {"notices", prepared.notices}};
  });
  return open_if_intact(name, cache).value();
}

}  // namespace braid::train
