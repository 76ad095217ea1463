#include "support/files.h"

#include <braid/error.h>

#include "support/json.h"
#include "tokenizer/companions.h"
#include "tokenizer/unicode.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace braid {
namespace {

namespace fs = std::filesystem;

// Without it, transformers would take the model's usual tokenizer class, which may not follow tokenizer.json.
constexpr const char* kPlainSettings = R"({"tokenizer_class": "PreTrainedTokenizerFast"})";
constexpr const char* kTemplatesFolder = "additional_chat_templates";

/// The paths, relative to `folder`, of the tokenizer's files in it.
std::vector<std::string> tokenizer_files_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path below : {"", kTemplatesFolder}) {
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(folder / below / ".", error)) {
      if (const fs::path name = below / entry.path().filename(); is_tokenizer_file(name)) names.push_back(name);
    }
    if (error && (below.empty() || error != std::errc::no_such_file_or_directory))
      throw UsageError("cannot read the folder '{}': {}", (folder / below).string(), error.message());
  }
  return names;
}

std::string from_hexadecimal(const nlohmann::json& digits, const fs::path& origin) {
  const std::string text = digits.is_string() ? digits.get<std::string>() : "?";
  std::string bytes;
  for (const char* at = text.data(); *at != '\0'; at += 2) {
    uint8_t byte = 0;
    if (std::from_chars(at, at + 2, byte, 16).ptr != at + 2)
      throw UsageError("'{}' holds a damaged tokenizer", origin.string());
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace

bool is_tokenizer_file(const fs::path& path) {
  constexpr std::array kNames = {"tokenizer.json",
                                 "tokenizer_config.json",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "chat_template.jinja",
                                 "chat_template.json",
                                 "vocab.json",
                                 "merges.txt",
                                 "vocab.txt",
                                 "tekken.json",
                                 "spiece.model",
                                 "sentencepiece.bpe.model",
                                 "tiktoken.model"};
  if (path.has_parent_path()) return path.parent_path() == kTemplatesFolder && path.extension() == ".jinja";
  const std::string name = path;
  return std::ranges::count(kNames, name) > 0 || name.starts_with("tokenizer.model") || name.ends_with(".tiktoken");
}

bool has_tokenizer(const fs::path& folder) { return !tokenizer_files_in(folder).empty(); }

TokenizerFiles read_tokenizer_files(const fs::path& path) {
  std::error_code reported_by_reading;
  const bool is_folder = is_directory(path, reported_by_reading);
  TokenizerFiles files = {{detail::kTokenizerSettingsFile, kPlainSettings}};
  if (!is_folder || !has_tokenizer(path))
    files[kTokenizerFile] = detail::read_text(is_folder ? path / kTokenizerFile : path);
  if (!is_folder && path.filename() != kTokenizerFile) return files;

  const fs::path folder = is_folder ? path : path.parent_path();
  for (const std::string& name : tokenizer_files_in(folder)) {
    const bool is_text = name.ends_with(".json") || name.ends_with(".txt") || name.ends_with(".jinja");
    files[name] = is_text ? detail::read_text(folder / name) : detail::read_file(folder / name);
  }
  detail::merge_companions(files, folder);
  return files;
}

TokenizerFiles byte_tokenizer_files() {
  nlohmann::json vocabulary;
  for (int byte = 0; byte < 256; ++byte)
    vocabulary[detail::spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
  return {{kTokenizerFile, detail::byte_level_definition(vocabulary, nlohmann::json::array(), false).dump()},
          {detail::kTokenizerSettingsFile, kPlainSettings}};
}

// A file of text is a string, and any other is {"hex": its bytes}.
std::string to_json(const TokenizerFiles& files) {
  nlohmann::json json = nlohmann::json::object();
  for (const auto& [name, bytes] : files) {
    if (detail::first_invalid_utf8(bytes)) {
      json[name]["hex"] = fmt::format("{:02x}", fmt::join(std::vector<uint8_t>(bytes.begin(), bytes.end()), ""));
    } else {
      json[name] = bytes;
    }
  }
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

TokenizerFiles tokenizer_files_from_json(std::string_view json, const fs::path& origin) {
  TokenizerFiles files;
  nlohmann::json saved = detail::parse_json_object(json, origin);
  for (auto& [name, file] : saved.get_ref<nlohmann::json::object_t&>()) {
    // The first checkpoints kept the model's generation_config.json here.
    if (!is_tokenizer_file(name) && name != "generation_config.json")
      throw UsageError("'{}' holds a tokenizer with the file '{}', which no tokenizer has", origin.string(), name);
    files[name] =
        file.is_string() ? file.get<std::string>() : from_hexadecimal(file.is_object() ? file["hex"] : file, origin);
  }
  return files;
}

}  // namespace braid
