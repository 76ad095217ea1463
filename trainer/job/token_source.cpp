#include "job/token_source.h"

#include "job/data_files.h"

namespace braid::train {
namespace {

/// Throws unless a model that comes with no tokenizer.json may have been made for bytes.
void check_takes_bytes(const Model& model) {
  if (model.folder.empty()) return;
  for (const char* other : {"tokenizer.model", "vocab.json"}) {
    if (!exists(model.folder / other)) continue;
    throw KeyedError(
        "data.tokenizer: the model expects the tokens of '{}', but braid reads only a tokenizer.json; set this key to "
        "one",
        (model.folder / other).string());
  }
  constexpr int64_t kNoVocabularyOfBytes = 10'000;
  if (model.vocabulary <= kNoVocabularyOfBytes) return;
  throw KeyedError(
      "data.tokenizer: '{}' has no tokenizer.json, and with {} tokens its model was not made for bytes; set this key "
      "to its tokenizer",
      model.folder.string(), model.vocabulary);
}

}  // namespace

bool holds_text(const std::vector<data::Input>& inputs) {
  return !inputs.empty() && inputs.front().kind != data::Input::Kind::Tokens;
}

data::JsonFields json_fields(const Config& config) {
  const auto gives = [&](const char* key) { return config.given.contains(key); };
  // The resolved.toml of braid 0.1 lists all three keys, whatever the data.
  const bool lists_all = gives("data.text_field") && gives("data.prompt_field") && gives("data.completion_field");
  const auto names = [&](const char* key) { return lists_all ? config.overridden.contains(key) : gives(key); };
  data::JsonFields fields{.names_text = names("data.text_field"),
                          .names_pair = names("data.prompt_field") || names("data.completion_field")};
  if (gives("data.text_field")) fields.text = config.data.text_field;
  if (gives("data.prompt_field")) fields.prompt = config.data.prompt_field;
  if (gives("data.completion_field")) fields.completion = config.data.completion_field;
  return fields;
}

TokenSet TokenSource::open_text(const std::string& role, const std::vector<data::Input>& inputs, bool require_fields) {
  if (tokenizer_.empty() && largest_unlabelled_ > UINT8_MAX) {
    throw KeyedError(
        "data.tokenizer: data.path has the token {}, which is no byte; set this key to the tokenizer that made "
        "those tokens, so that the validation text gets the same",
        largest_unlabelled_);
  }
  if (tokenizer_.empty()) adopt(byte_tokenizer_files());
  if (date_.empty() && chat::uses_date(tokenizer_)) date_ = cache_.remember("date", {}, chat::today);
  data::PrepareOptions options{json_fields(config_), require_fields, config_.data.add_bos, rules_, tokenizer_};
  options.names_template = !config_.data.chat_template.empty();
  if (!date_.empty()) options.date = date_;
  TokenSet set = tokenise_text(role, inputs, options, [this] { return make_tokenizer(); }, cache_);
  if (set.digest.largest < model_.vocabulary) return set;
  const Tokenizer tokenizer = make_tokenizer();
  throw UsageError(
      "the text has the token {} ({:?}), but the model's vocabulary runs from 0 to {}; set model.vocabulary to {}{}",
      set.digest.largest, tokenizer.spelling(set.digest.largest), model_.vocabulary - 1, tokenizer.size(),
      model_.folder.empty() ? "" : ", which adds rows for the tokenizer's new tokens");
}

TokenSet TokenSource::open_tokens(const std::string& role, const std::vector<data::Input>& inputs) {
  std::vector<Config::Path> files;
  for (const data::Input& input : inputs) files.push_back(input.path);
  TokenSet set = open_token_files(files, model_.vocabulary, rules_, cache_);
  TokenizerFiles recorded = set.tokens.tokenizer();
  if (recorded.empty()) {
    largest_unlabelled_ = set.digest.largest;
  } else if (tokenizer_.empty()) {
    adopt(std::move(recorded));
    recorded_in_ = files.front();
  } else if (!recorded_in_.empty() && !same_vocabulary(recorded, tokenizer_)) {
    throw UsageError("'{}' was prepared with another tokenizer than '{}'; prepare both with the same --tokenizer",
                     files.front().string(), recorded_in_.string());
  } else if (!same_vocabulary(recorded, tokenizer_)) {
    throw UsageError(
        "'{}' was prepared with {} than the job's; prepare it again with --tokenizer '{}'", files.front().string(),
        recorded == byte_tokenizer_files() ? "bytes as its tokens, which is another tokenizer" : "another tokenizer",
        tokenizer_origin().string());
  } else if (set.tokens.record_kind() == data::RecordKind::Chat) {
    if (role == kTraining) tokenizer_ = std::move(recorded);  // It has the template that the model is taught.
  } else if (recorded != tokenizer_ && !Tokenizer(recorded).prefix().empty()) {
    tokenizer_ = with_begin_of_text(tokenizer_);  // The documents were prepared with --add-bos.
  }
  return set;
}

void TokenSource::adopt(TokenizerFiles tokenizer) {
  if (tokenizer == byte_tokenizer_files()) check_takes_bytes(model_);
  tokenizer_ = std::move(tokenizer);
}

Config::Path TokenSource::tokenizer_origin() const {
  return config_.data.tokenizer.empty() ? model_.folder / kTokenizerFile : config_.tokenizer_path();
}

Tokenizer TokenSource::make_tokenizer() const {
  Tokenizer tokenizer = naming_key("data.tokenizer", [&] { return Tokenizer(tokenizer_, tokenizer_origin()); });
  // A folder's files may add tokens, such as one for padding, for which its model has no row. They do no harm unless
  // the text has them, which `open_text` refuses.
  int64_t needed = tokenizer.size();
  while (!model_.folder.empty() && tokenizer.is_added(needed - 1)) --needed;
  if (needed <= model_.vocabulary || tokenizer_ == byte_tokenizer_files()) return tokenizer;
  throw UsageError("the tokenizer has {} tokens, but the model only {}; {}set model.vocabulary to {}", tokenizer.size(),
                   model_.vocabulary,
                   model_.folder.empty() ? "" : "use the tokenizer that the model was trained with, or ",
                   tokenizer.size());
}

}  // namespace braid::train
