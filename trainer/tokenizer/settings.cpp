// Holds tokenizer_config.json against tokenizer.json: says where the two disagree, and makes them agree for an export.

#include "tokenizer/companions.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/word_patterns.h"

#include <algorithm>

namespace braid {
namespace {

using detail::find_added;
using detail::kTokenizerSettingsFile;
using detail::parse_file;
using nlohmann::json;

std::optional<Tokenizer> runnable(const TokenizerFiles& files) {
  try {
    return Tokenizer(files);
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

/// The settings of tokenizer_config.json that describe `definition`. To the Llama class, `legacy` means that the space
/// before a text is also put after each added token.
json settings_implied_by(const json& definition) {
  const detail::Frame frame = detail::frame_of(definition);
  json implied = {
      {"add_bos_token", !frame.prefix.empty()}, {"add_eos_token", !frame.suffix.empty()}, {"add_prefix_space", false}};
  for (const json& step : detail::steps_of(definition, "normalizer")) {
    if (step.at("type") == "Prepend") implied["add_prefix_space"] = implied["legacy"] = true;
  }
  for (const json& step : detail::steps_of(definition, "pre_tokenizer")) {
    if (step.at("type") == "ByteLevel" && step.value("add_prefix_space", false)) implied["add_prefix_space"] = true;
    if (step.at("type") != "Metaspace" || detail::prepend_scheme_of(step) == detail::PrependScheme::Never) continue;
    implied["add_prefix_space"] = true;
    implied.emplace("legacy", detail::prepend_scheme_of(step) == detail::PrependScheme::Always);
  }
  return implied;
}

/// Writes out the defaults of the class that `settings` names. A role gets its token only if that is an added token.
void add_class_defaults(json& settings, const json& added_tokens) {
  static const json kDefaults = json::parse(R"({
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"},
    "GPTNeoXTokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>",
                         "pad_token": "<|padding|>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "padding_side": "left"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>",
                       "mask_token": "<mask>", "padding_side": "left"}})");
  const json defaults = kDefaults.value(detail::tokenizer_class(settings), json::object());
  for (const auto& item : defaults.items()) {
    if (!item.key().ends_with("_token") || !find_added(added_tokens, item.value()).is_null())
      settings.emplace(item.key(), item.value());
  }
  settings.emplace("model_input_names", json::array({"input_ids", "attention_mask"}));
}

/// transformers 5 writes a list as `extra_special_tokens`, where version 4 fails on anything but an object. Both read
/// `additional_special_tokens`, though version 5 only if the other is absent.
void rename_list_of_special_tokens(json& settings) {
  if (!settings.contains("extra_special_tokens")) return;
  const json extra = settings["extra_special_tokens"];
  if (extra.is_object() && !extra.empty()) return;
  settings.erase("extra_special_tokens");
  for (const json& token : extra) {
    json& list = settings["additional_special_tokens"];
    if (!list.is_array()) list = json::array();
    if (std::ranges::count(list, token) == 0) list.push_back(token);
  }
}

/// Whether transformers' Qwen2Tokenizer, which keeps only the vocabulary and merges, builds this tokenizer again.
bool is_qwen2_tokenizer(const TokenizerFiles& files, json definition) {
  const json words = {{"type", "Split"}, {"pattern", {{"Regex", detail::kQwen2Pattern}}}, {"behavior", "Isolated"}};
  const json bytes = {{"type", "ByteLevel"}, {"use_regex", false}};
  definition["normalizer"] = {{"type", "NFC"}};
  definition["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {words, bytes}}};
  definition["model"] = {{"vocab", definition["model"]["vocab"]}, {"merges", definition["model"]["merges"]}};
  return !find_added(detail::added_tokens_of(definition), detail::kGpt2EndOfText).is_null() &&
         tokenizer_digest({{kTokenizerFile, definition.dump()}}) ==
             tokenizer_digest({{kTokenizerFile, files.at(kTokenizerFile)}});
}

// A model's own tokenizer class rebuilds parts of tokenizer.json, and differently in each version of transformers. The
// plain class runs the file as it is.
void name_class(const TokenizerFiles& files, const json& definition, json& settings, json* model_config) {
  constexpr const char* kPlainClass = "PreTrainedTokenizerFast";
  settings["tokenizer_class"] = kPlainClass;
  const json model_type = model_config != nullptr ? model_config->value("model_type", json()) : json();

  // llama.cpp tells Phi-4's byte-level tokenizer from Phi-3's by this name. For this type of model, both versions of
  // transformers run tokenizer.json under it.
  const auto is_byte_level = [](const json& step) { return step.at("type") == "ByteLevel"; };
  if (model_type == "phi3" && std::ranges::any_of(detail::steps_of(definition, "pre_tokenizer"), is_byte_level) &&
      !find_added(detail::added_tokens_of(definition), detail::kGpt2EndOfText).is_null()) {
    settings["tokenizer_class"] = "GPT2Tokenizer";
  }
  // For this type, transformers 5 takes Qwen2Tokenizer in place of any class in tokenizer_config.json, but it obeys the
  // one in config.json.
  if (model_type == "qwen2" && !is_qwen2_tokenizer(files, definition)) {
    settings.erase("tokenizer_class");
    (*model_config)["tokenizer_class"] = kPlainClass;
  }
}

/// A notice for each file that states another id for an added token than the token gets.
void add_notices_of_ids(const TokenizerFiles& files, const json& definition, std::vector<std::string>& notices) {
  std::map<std::string, json> ids;
  for (const json& token : detail::added_tokens_of(definition)) ids[token["content"].get<std::string>()] = token["id"];
  const json own = definition.value("added_tokens", json::array());
  const std::pair<const char*, std::vector<json>> lists[] = {
      {kTokenizerFile, std::vector<json>(own.begin(), own.end())},
      {kTokenizerSettingsFile, detail::listed_tokens(files, kTokenizerSettingsFile)},
      {detail::kAddedTokensFile, detail::listed_tokens(files, detail::kAddedTokensFile)}};
  for (const auto& [file, tokens] : lists) {
    const auto other = std::ranges::find_if(tokens, [&](const json& token) {
      return ids[token["content"].get<std::string>()] != token.value("id", json());
    });
    if (other == tokens.end()) continue;
    const json& id = ids[other->at("content").get<std::string>()];
    notices.push_back(fmt::format("{} gives the token {} the id {}, but transformers and braid give it {}", file,
                                  other->at("content").dump(), other->value("id", json()).dump(),
                                  id.is_null() ? "none" : id.dump()));
  }
}

std::vector<std::string> disagreements(const TokenizerFiles& files) {
  const json definition = parse_file(files, kTokenizerFile);
  const json settings = parse_file(files, kTokenizerSettingsFile);
  std::vector<std::string> notices;
  json implied = settings_implied_by(definition);
  implied["fix_mistral_regex"] = false;
  for (const auto& item : implied.items()) {
    const json stated = settings.value(item.key(), json());
    if (!stated.is_boolean() || stated == item.value()) continue;
    std::string_view more = item.key() == "add_bos_token" && stated == true ? "; data.add_bos adds the token" : "";
    if (item.key() == "legacy")
      more = stated == true ? ": no space follows an added token" : ": a space follows each added token";
    notices.push_back(fmt::format(
        "tokenizer_config.json sets {} to {}, but tokenizer.json does otherwise, and braid follows tokenizer.json{}",
        item.key(), stated.dump(), more));
  }
  if (settings.contains("fast_tokenizer_files"))
    notices.emplace_back("tokenizer_config.json lists fast_tokenizer_files, but braid follows tokenizer.json");
  add_notices_of_ids(files, definition, notices);
  return notices;
}

}  // namespace

// braid overrules nothing in a tokenizer that it cannot run. That is asked last, because loading one can take seconds.
std::vector<std::string> tokenizer_notices(const TokenizerFiles& files) {
  try {
    const auto notices = detail::naming_file(kTokenizerFile, [&] { return disagreements(files); });
    return notices.empty() || runnable(files) ? notices : std::vector<std::string>();
  } catch (const UsageError&) {
    return {};
  }
}

TokenizerFiles with_begin_of_text(TokenizerFiles files) {
  const Tokenizer tokenizer(files);
  const std::optional<int32_t> first = tokenizer.begin_of_text();
  detail::Frame frame{tokenizer.prefix(), tokenizer.suffix()};
  if (!first || std::ranges::count(frame.prefix, *first) > 0) return files;
  frame.prefix.insert(frame.prefix.begin(), *first);
  json definition = parse_file(files, kTokenizerFile);
  detail::set_frame(definition, frame);
  files[kTokenizerFile] = definition.dump();
  json settings = parse_file(files, kTokenizerSettingsFile);
  settings["add_bos_token"] = true;
  files[kTokenizerSettingsFile] = settings.dump(2);
  return files;
}

TokenizerFiles for_transformers(TokenizerFiles files, json* model_config) {
  const std::optional<Tokenizer> tokenizer = runnable(files);
  if (!tokenizer) return files;
  const json definition = parse_file(files, kTokenizerFile);
  const json added_tokens = detail::added_tokens_of(definition);
  json settings = parse_file(files, kTokenizerSettingsFile);
  if (!settings.contains("added_tokens_decoder")) {
    const json roles = detail::without_flags(parse_file(files, detail::kRolesFile));
    settings.insert(roles.begin(), roles.end());
  }
  for (const auto& [role, id] :
       {std::pair("bos_token", tokenizer->begin_of_text()), std::pair("eos_token", tokenizer->end_of_text())}) {
    if (id && tokenizer->is_added(*id) && settings[role].is_null()) settings[role] = tokenizer->spelling(*id);
  }
  add_class_defaults(settings, added_tokens);
  rename_list_of_special_tokens(settings);
  name_class(files, definition, settings, model_config);

  for (const char* key : {"auto_map", "fast_tokenizer_files", "tokenizer_file", "from_slow", "fix_mistral_regex"})
    settings.erase(key);
  settings.update(settings_implied_by(definition));
  json& listed = settings["added_tokens_decoder"] = json::object();
  for (const json& token : added_tokens) (listed[token["id"].dump()] = token).erase("id");
  files[kTokenizerSettingsFile] = settings.dump(2) + "\n";
  return files;
}

}  // namespace braid
