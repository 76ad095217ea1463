#include "chat/templates.h"

#include "chat/records.h"
#include "jinja/template.h"
#include "support/checksum.h"
#include "support/files.h"
#include "support/json.h"
#include "tokenizer/companions.h"

#include <fmt/chrono.h>

#include <algorithm>

namespace braid::chat {
namespace {

namespace fs = std::filesystem;
using detail::kTokenizerSettingsFile;

constexpr const char* kTemplateKey = "chat_template";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kProcessorFile = "chat_template.json";
constexpr const char* kNamedTemplatesFolder = "additional_chat_templates";

bool is_template_file(const fs::path& name) { return name.extension() == ".jinja"; }

/// The `chat_template` of a JSON file: a string, a list of {"name", "template"}, or an object of strings.
TemplateSources templates_in(const nlohmann::json& settings, const std::string& file) {
  const nlohmann::json stated = settings.value(kTemplateKey, nlohmann::json());
  if (stated.is_string()) return {{kDefaultTemplate, stated.get<std::string>()}};
  TemplateSources templates;
  try {
    for (const auto& item : stated.items()) {
      if (stated.is_object()) {
        templates[item.key()] = item.value().get<std::string>();
      } else {
        templates[item.value().at("name").get<std::string>()] = item.value().at("template").get<std::string>();
      }
    }
  } catch (const nlohmann::json::exception&) {
    throw UsageError("'{}': chat_template must be a string, or a list of objects with a name and a template", file);
  }
  return templates;
}

TemplateSources read_templates(const fs::path& path) {
  std::error_code reported_by_reading;
  if (is_directory(path, reported_by_reading)) return templates_of(read_tokenizer_files(path));
  const std::string text = detail::read_text(path);
  if (path.extension() == ".json") return templates_in(detail::parse_json_object(text, path), path);
  return {{kDefaultTemplate, text}};
}

}  // namespace

TemplateSources templates_of(const TokenizerFiles& files) {
  TemplateSources templates;
  for (const auto& [name, text] : files) {
    if (is_template_file(name)) templates[name == kTemplateFile ? kDefaultTemplate : fs::path(name).stem()] = text;
  }
  for (const char* file : {kTokenizerSettingsFile, kProcessorFile}) {
    if (templates.empty()) templates = templates_in(detail::parse_file(files, file), file);
  }
  return templates;
}

TokenizerFiles with_templates(TokenizerFiles files, const TemplateSources& templates) {
  std::erase_if(files, [](const auto& file) { return is_template_file(file.first) || file.first == kProcessorFile; });
  if (nlohmann::json settings = detail::parse_file(files, kTokenizerSettingsFile); settings.erase(kTemplateKey) > 0)
    files[kTokenizerSettingsFile] = settings.dump(2);
  for (const auto& [name, text] : templates) {
    const std::string file =
        name == kDefaultTemplate ? kTemplateFile : fmt::format("{}/{}.jinja", kNamedTemplatesFolder, name);
    if (!is_tokenizer_file(file)) throw UsageError("'{}' cannot be the name of a chat template", name);
    files[file] = text;
  }
  return files;
}

TokenizerFiles with_chat_template(TokenizerFiles files, const fs::path& path) {
  const TemplateSources templates = read_templates(path);
  if (templates.empty()) throw UsageError("'{}' holds no chat template", path.string());
  for (const auto& [name, text] : templates) {
    if (name != kDefaultTemplate && name != kToolTemplate) continue;
    try {
      const jinja::Template parsed(text);
    } catch (const UsageError& error) {
      throw UsageError("the chat template of '{}', {}", path.string(), error.what());
    }
    if (text.find("messages") == std::string::npos)
      throw UsageError("'{}' is not a chat template: it does not use the variable 'messages'", path.string());
  }
  return with_templates(std::move(files), templates);
}

std::map<std::string, std::string> special_tokens_of(const TokenizerFiles& files) {
  std::map<std::string, std::string> tokens;
  const auto add = [&tokens](const nlohmann::json& roles) {
    for (const auto& item : roles.items()) {
      const nlohmann::json token =
          item.key().ends_with("_token") ? detail::without_flags(item.value()) : nlohmann::json();
      if (token.is_string()) tokens.emplace(item.key(), token.get<std::string>());
    }
  };
  for (const char* file : {kTokenizerSettingsFile, detail::kRolesFile}) {
    const nlohmann::json settings = detail::parse_file(files, file);
    add(settings);
    for (const char* more : {"extra_special_tokens", "model_specific_special_tokens"})
      add(settings.value(more, nlohmann::json()));
  }
  return tokens;
}

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return fmt::format("{:%F}", *localtime_r(&now, &local));
}

bool uses_date(const TokenizerFiles& files) {
  return std::ranges::any_of(templates_of(files),
                             [](const auto& named) { return named.second.find("strftime_now") != std::string::npos; });
}

std::string template_digest(const TokenizerFiles& files) {
  const TemplateSources templates = templates_of(files);
  if (templates.empty()) return "";
  std::string all;
  for (const auto& [name, text] : templates) all += fmt::format("{} {} {}", name, text.size(), text);
  for (const auto& [role, token] : special_tokens_of(files)) {
    if (role == "eos_token" || all.find(role) != std::string::npos) all += fmt::format("\n{}", token);
  }
  return detail::checksum(all);
}

}  // namespace braid::chat
