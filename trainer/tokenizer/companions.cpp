#include "tokenizer/companions.h"

#include "support/json.h"

#include <algorithm>
#include <set>
#include <sstream>

namespace braid::detail {
namespace {

using nlohmann::json;
using nlohmann::ordered_json;

/// An entry of `added_tokens`, from a token as the companions write it: a string, or an object with flags.
json as_added_token(const json& token, bool special) {
  json entry = token.is_string() ? json{{"content", token}} : token;
  entry["content"] = entry.at("content").get<std::string>();
  entry["special"] = special || entry.value("special", false);
  entry.emplace("normalized", !entry["special"].get<bool>());
  return entry;
}

/// The tokens to which `settings` gives a role, in the order in which transformers adds those that are new.
std::vector<json> tokens_with_roles(const ordered_json& settings) {
  std::vector<json> tokens;
  const auto add = [&tokens](const ordered_json& token) {
    if (token.is_string() || token.is_object()) tokens.push_back(as_added_token(token, /*special=*/true));
  };
  for (const char* role : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})
    add(settings.value(role, ordered_json()));
  for (const auto& item : settings.items()) {
    if (item.key().ends_with("_token")) add(item.value());
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const ordered_json& token : settings.value(list, ordered_json())) add(token);
  }
  return tokens;
}

/// `settings` with its keys, and those of `extra_special_tokens`, in the order that the companions have. New tokens get
/// their ids in that order.
ordered_json in_order_of_files(const json& settings, const TokenizerFiles& files) {
  const auto parse = [&files](const char* name) {
    return ordered_json::parse(files.contains(name) ? files.at(name) : "{}");
  };
  ordered_json ordered = parse(kTokenizerSettingsFile);
  if (!settings.contains("added_tokens_decoder")) ordered.update(parse(kRolesFile));
  for (const auto& item : settings.items()) {
    if (!ordered.contains(item.key())) ordered[item.key()] = item.value();
  }
  return ordered;
}

json gpt2_definition(const TokenizerFiles& files, const std::filesystem::path& folder) {
  json merges = json::array();
  std::istringstream lines(files.at("merges.txt"));
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  return byte_level_definition(parse_file(files, "vocab.json", folder), std::move(merges), /*use_regex=*/true);
}

/// The `added_tokens` of `definition` with those of its companions. The list in tokenizer_config.json may also change
/// the flags of a token, and makes transformers ignore added_tokens.json.
void merge_added_tokens(json& definition, const json& settings, const TokenizerFiles& files,
                        const std::filesystem::path& folder) {
  const bool has_list = settings.contains("added_tokens_decoder");
  const std::vector<json> with_roles = naming_file(
      folder / kTokenizerSettingsFile, [&] { return tokens_with_roles(in_order_of_files(settings, files)); });
  json& tokens = definition["added_tokens"] = added_tokens_of(definition);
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
  tokens = added_tokens_of(definition);
}

/// The ids that a setting such as add_bos_token puts at its end of a text.
std::vector<int32_t> asked_for(const json& definition, const json& settings, const char* flag, const char* role) {
  if (settings.value(flag, json()) != true || settings.value(role, json()).is_null()) return {};
  const json token = find_added(definition["added_tokens"], as_added_token(settings[role], true)["content"]);
  return token.is_null() ? std::vector<int32_t>() : std::vector{token["id"].get<int32_t>()};
}

}  // namespace

json parse_file(const TokenizerFiles& files, const char* name, const std::filesystem::path& folder) {
  return files.contains(name) ? parse_json_object(files.at(name), folder / name) : json::object();
}

json without_flags(json roles) {
  if (roles.contains("content")) return roles["content"];
  if (!roles.is_structured()) return roles;
  for (json& part : roles) part = without_flags(part);
  return roles;
}

std::vector<json> listed_tokens(const TokenizerFiles& files, const char* file, const std::filesystem::path& folder) {
  const json contents = parse_file(files, file, folder);
  std::vector<json> tokens;
  naming_file(folder / file, [&] {
    const bool is_settings = file == std::string_view(kTokenizerSettingsFile);
    const json list = is_settings ? contents.value("added_tokens_decoder", json()) : contents;
    for (const auto& item : list.items()) {
      tokens.push_back(as_added_token(is_settings ? item.value() : json(item.key()), /*special=*/false));
      tokens.back()["id"] = whole_number(is_settings ? json::parse(item.key()) : item.value());
    }
  });
  std::ranges::stable_sort(tokens, {}, [](const json& token) { return token["id"].get<int64_t>(); });
  return tokens;
}

json find_added(const json& added_tokens, const json& content) {
  const auto found = std::ranges::find_if(added_tokens, [&](const json& token) { return token["content"] == content; });
  return found == added_tokens.end() ? json() : *found;
}

std::string tokenizer_class(const json& settings) {
  const json stated = settings.value("tokenizer_class", json());
  const std::string name = stated.is_string() ? stated.get<std::string>() : "GPT2Tokenizer";
  return name.ends_with("Fast") ? name.substr(0, name.rfind("Fast")) : name;
}

void merge_companions(TokenizerFiles& files, const std::filesystem::path& folder) {
  const json stated = parse_file(files, kTokenizerSettingsFile, folder);
  json settings = stated;
  const json roles = parse_file(files, kRolesFile, folder);
  naming_file(folder / kRolesFile, [&] { return tokens_with_roles(roles); });
  const bool takes_roles = !settings.contains("added_tokens_decoder");
  if (takes_roles) settings.update(roles);

  // A folder without a tokenizer_config.json has been given one that names the plain class.
  std::error_code absent;
  const bool has_settings = exists(folder / kTokenizerSettingsFile, absent);
  const bool is_gpt2 = tokenizer_class(settings) == "GPT2Tokenizer" || !has_settings;
  const bool is_new = !files.contains(kTokenizerFile);
  if (is_new && !(is_gpt2 && files.contains("vocab.json") && files.contains("merges.txt"))) {
    if (!has_settings) files.erase(kTokenizerSettingsFile);
    return;
  }

  naming_file(folder / (is_new ? "vocab.json" : kTokenizerFile), [&] {
    json definition = is_new ? gpt2_definition(files, folder) : parse_file(files, kTokenizerFile, folder);
    if (is_new && definition["model"]["vocab"].contains(kGpt2EndOfText)) {
      for (const char* role : {"bos_token", "eos_token", "unk_token"}) settings.emplace(role, kGpt2EndOfText);
    }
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

std::optional<std::string> token_for_role(const TokenizerFiles& files, const char* role) {
  for (const char* file : {kTokenizerSettingsFile, kRolesFile}) {
    const json token = parse_file(files, file)[role];
    if (token.is_null()) continue;
    return naming_file(file, [&] { return as_added_token(token, true)["content"].get<std::string>(); });
  }
  return std::nullopt;
}

bool splits_special_tokens(const TokenizerFiles& files) {
  return parse_file(files, kTokenizerSettingsFile)["split_special_tokens"] == true;
}

}  // namespace braid::detail
