#include "tokenizer/companions.h"

#include "support/json.h"
#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <set>
#include <sstream>

namespace braid {
namespace {

using detail::kTokenizerSettingsFile;
using detail::naming_file;
using nlohmann::json;

constexpr const char* kRolesFile = "special_tokens_map.json";
constexpr const char* kAddedTokensFile = "added_tokens.json";
constexpr const char* kGpt2EndOfText = "<|endoftext|>";

/// An empty object if there is no such file.
json parse_file(const TokenizerFiles& files, const char* name, const std::filesystem::path& folder = {}) {
  return files.contains(name) ? detail::parse_json_object(files.at(name), folder / name) : json::object();
}

/// An entry of `added_tokens`, from a token as the companions write it: a string, or an object with flags.
json as_added_token(const json& token, bool special) {
  json entry = token.is_string() ? json{{"content", token}} : token;
  entry["content"] = entry.at("content").get<std::string>();
  entry["special"] = special || entry.value("special", false);
  entry.emplace("normalized", !entry["special"].get<bool>());
  return entry;
}

/// The tokens to which `settings` gives a role, in the order in which transformers adds those that are new.
std::vector<json> tokens_with_roles(const json& settings) {
  std::vector<json> tokens;
  const auto add = [&tokens](const json& token) {
    if (token.is_string() || token.is_object()) tokens.push_back(as_added_token(token, /*special=*/true));
  };
  for (const char* role : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})
    add(settings.value(role, json()));
  for (const auto& item : settings.items()) {
    if (item.key().ends_with("_token")) add(item.value());
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const json& token : settings.value(list, json())) add(token);
  }
  return tokens;
}

/// The roles of a special_tokens_map.json in the form that tokenizer_config.json takes: each token is its text.
json without_flags(json roles) {
  if (roles.contains("content")) return roles["content"];
  if (!roles.is_structured()) return roles;
  for (json& part : roles) part = without_flags(part);
  return roles;
}

/// The added tokens that a companion lists, each with the id that it states, in order of those.
std::vector<json> listed_tokens(const TokenizerFiles& files, const char* file,
                                const std::filesystem::path& folder = {}) {
  const json contents = parse_file(files, file, folder);
  std::vector<json> tokens;
  naming_file(folder / file, [&] {
    const bool is_settings = file == std::string_view(kTokenizerSettingsFile);
    const json list = is_settings ? contents.value("added_tokens_decoder", json()) : contents;
    for (const auto& item : list.items()) {
      tokens.push_back(as_added_token(is_settings ? item.value() : json(item.key()), /*special=*/false));
      tokens.back()["id"] = is_settings ? json::parse(item.key()).get<int64_t>() : item.value().get<int64_t>();
    }
  });
  std::ranges::stable_sort(tokens, {}, [](const json& token) { return token["id"].get<int64_t>(); });
  return tokens;
}

bool has_class(const json& settings, std::string_view prefix) {
  const json name = settings.value("tokenizer_class", json());
  return name.is_string() && name.get<std::string>().starts_with(prefix);
}

/// Whether transformers would take GPT2Tokenizer, which builds its steps from tokenizer_config.json.
bool is_gpt2_class(const json& settings) {
  return has_class(settings, "GPT2Tokenizer") || settings.value("tokenizer_class", json()).is_null();
}

json gpt2_definition(const TokenizerFiles& files, const std::filesystem::path& folder) {
  json merges = json::array();
  std::istringstream lines(files.at("merges.txt"));
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  return detail::byte_level_definition(parse_file(files, "vocab.json", folder), std::move(merges), /*use_regex=*/true);
}

/// Gives GPT2Tokenizer's default to each of its roles that `settings` does not mention.
void add_gpt2_roles(json& settings) {
  for (const char* role : {"bos_token", "eos_token", "unk_token"}) settings.emplace(role, kGpt2EndOfText);
}

json find_added(const json& added_tokens, const json& content) {
  const auto found = std::ranges::find_if(added_tokens, [&](const json& token) { return token["content"] == content; });
  return found == added_tokens.end() ? json() : *found;
}

/// The `added_tokens` of `definition` with those of its companions. The list in tokenizer_config.json may also change
/// the flags of a token, and makes transformers ignore added_tokens.json.
void merge_added_tokens(json& definition, const json& settings, const TokenizerFiles& files,
                        const std::filesystem::path& folder) {
  const bool has_list = settings.contains("added_tokens_decoder");
  const std::vector<json> with_roles =
      naming_file(folder / kTokenizerSettingsFile, [&] { return tokens_with_roles(settings); });
  json& tokens = definition["added_tokens"] = detail::added_tokens_of(definition);
  std::set<std::string> known;
  std::set<std::string> special;
  for (const json& token : tokens) known.insert(token["content"].get<std::string>());
  for (const json& token : with_roles) special.insert(token["content"].get<std::string>());

  for (const json& token : listed_tokens(files, has_list ? kTokenizerSettingsFile : kAddedTokensFile, folder)) {
    const std::string content = token["content"];
    if (known.insert(content).second || has_list)
      tokens.push_back(has_list ? token : as_added_token(content, special.contains(content)));
  }
  for (const json& token : with_roles) {
    if (known.insert(token["content"].get<std::string>()).second) tokens.push_back(token);
  }
  tokens = detail::added_tokens_of(definition);
}

/// The ids that a setting such as add_bos_token puts at its end of a text.
std::vector<int32_t> asked_for(const json& definition, const json& settings, const char* flag, const char* role) {
  if (settings.value(flag, json()) != true || settings.value(role, json()).is_null()) return {};
  const json token = find_added(definition["added_tokens"], as_added_token(settings[role], true)["content"]);
  return token.is_null() ? std::vector<int32_t>() : std::vector{token["id"].get<int32_t>()};
}

/// The settings of tokenizer_config.json that describe `definition`.
json settings_implied_by(const json& definition) {
  const detail::Frame frame = detail::frame_of(definition);
  const auto adds_space = [](const json& step) { return step.value("add_prefix_space", false); };
  return {{"add_bos_token", !frame.prefix.empty()},
          {"add_eos_token", !frame.suffix.empty()},
          {"add_prefix_space", std::ranges::any_of(detail::steps_of(definition, "pre_tokenizer"), adds_space)}};
}

bool braid_can_run(const TokenizerFiles& files) {
  try {
    return Tokenizer(files).size() > 0;
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace

void detail::merge_companions(TokenizerFiles& files, const std::filesystem::path& folder) {
  const json stated = parse_file(files, kTokenizerSettingsFile, folder);
  json settings = stated;
  const json roles = parse_file(files, kRolesFile, folder);
  naming_file(folder / kRolesFile, [&] { return tokens_with_roles(roles); });
  const bool takes_roles = !settings.contains("added_tokens_decoder");
  if (takes_roles) settings.update(roles);

  // A folder without a tokenizer_config.json has been given one that names the plain class.
  std::error_code absent;
  const bool has_settings = exists(folder / kTokenizerSettingsFile, absent);
  const bool is_gpt2 = is_gpt2_class(settings) || !has_settings;
  const bool is_new = !files.contains(kTokenizerFile);
  if (is_new && !(is_gpt2 && files.contains("vocab.json") && files.contains("merges.txt"))) {
    if (!has_settings) files.erase(kTokenizerSettingsFile);
    return;
  }

  naming_file(folder / (is_new ? "vocab.json" : kTokenizerFile), [&] {
    json definition = is_new ? gpt2_definition(files, folder) : parse_file(files, kTokenizerFile, folder);
    if (is_new && definition["model"]["vocab"].contains(kGpt2EndOfText)) add_gpt2_roles(settings);
    const json own_tokens = added_tokens_of(definition);
    merge_added_tokens(definition, settings, files, folder);
    bool changed = is_new || definition["added_tokens"] != own_tokens;

    const json space = settings.value("add_prefix_space", json());
    json& pre_tokenizer = definition["pre_tokenizer"];
    if (is_gpt2 && space.is_boolean() && pre_tokenizer.is_object() && pre_tokenizer["type"] == "ByteLevel")
      changed |= std::exchange(pre_tokenizer["add_prefix_space"], space) != space;
    if (is_new) {
      set_frame(definition, {asked_for(definition, settings, "add_bos_token", "bos_token"),
                             asked_for(definition, settings, "add_eos_token", "eos_token")});
    }
    if (changed) files[kTokenizerFile] = definition.dump();
  });
  if (takes_roles) settings.update(without_flags(roles));
  if (settings != stated) files[kTokenizerSettingsFile] = settings.dump(2);
}

std::optional<std::string> detail::token_for_role(const TokenizerFiles& files, const char* role) {
  for (const char* file : {kTokenizerSettingsFile, kRolesFile}) {
    const json token = parse_file(files, file)[role];
    if (token.is_null()) continue;
    return naming_file(file, [&] { return as_added_token(token, true)["content"].get<std::string>(); });
  }
  return std::nullopt;
}

bool detail::splits_special_tokens(const TokenizerFiles& files) {
  return parse_file(files, kTokenizerSettingsFile)["split_special_tokens"] == true;
}

std::vector<std::string> tokenizer_notices(const TokenizerFiles& files) {
  if (!braid_can_run(files)) return {};
  const json definition = parse_file(files, kTokenizerFile);
  const json settings = parse_file(files, kTokenizerSettingsFile);
  std::vector<std::string> notices;
  const json implied = settings_implied_by(definition);
  for (const auto& item : implied.items()) {
    const json stated = settings.value(item.key(), json());
    if (!stated.is_boolean() || stated == item.value()) continue;
    notices.push_back(fmt::format(
        "tokenizer_config.json sets {} to {}, but tokenizer.json does otherwise, and braid follows tokenizer.json{}",
        item.key(), stated.dump(),
        item.key() == "add_bos_token" && stated == true ? "; data.add_bos adds the token" : ""));
  }
  if (settings.contains("fast_tokenizer_files"))
    notices.emplace_back("tokenizer_config.json lists fast_tokenizer_files, but braid follows tokenizer.json");

  std::map<std::string, json> ids;
  for (const json& token : detail::added_tokens_of(definition)) ids[token["content"].get<std::string>()] = token["id"];
  const json own = definition.value("added_tokens", json::array());
  const std::pair<const char*, std::vector<json>> lists[] = {
      {kTokenizerFile, std::vector<json>(own.begin(), own.end())},
      {kTokenizerSettingsFile, listed_tokens(files, kTokenizerSettingsFile)},
      {kAddedTokensFile, listed_tokens(files, kAddedTokensFile)}};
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
  return notices;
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

// A model's own tokenizer class rebuilds parts of tokenizer.json, and differently in each version of transformers. Only
// the plain class runs the file as it is. That class has no defaults, so those of the former class are written out.
TokenizerFiles for_transformers(TokenizerFiles files) {
  if (!braid_can_run(files)) return files;
  const json definition = parse_file(files, kTokenizerFile);
  const json added_tokens = detail::added_tokens_of(definition);
  json settings = parse_file(files, kTokenizerSettingsFile);
  if (!settings.contains("added_tokens_decoder")) {
    const json roles = without_flags(parse_file(files, kRolesFile));
    settings.insert(roles.begin(), roles.end());
  }

  const Tokenizer tokenizer(files);
  for (const auto& [role, id] :
       {std::pair("bos_token", tokenizer.begin_of_text()), std::pair("eos_token", tokenizer.end_of_text())}) {
    if (id && tokenizer.is_added(*id) && settings[role].is_null()) settings[role] = tokenizer.decode(*id);
  }
  if (is_gpt2_class(settings) && !find_added(added_tokens, kGpt2EndOfText).is_null()) add_gpt2_roles(settings);
  if (has_class(settings, "LlamaTokenizer")) settings.emplace("padding_side", "left");
  settings.emplace("model_input_names", json::array({"input_ids", "attention_mask"}));

  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  for (const char* key : {"auto_map", "fast_tokenizer_files", "tokenizer_file", "from_slow"}) settings.erase(key);
  settings.update(settings_implied_by(definition));
  json& listed = settings["added_tokens_decoder"] = json::object();
  for (const json& token : added_tokens) (listed[token["id"].dump()] = token).erase("id");
  files[kTokenizerSettingsFile] = settings.dump(2) + "\n";
  return files;
}

}  // namespace braid
