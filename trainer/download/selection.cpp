#include "download/selection.h"

#include <braid/error.h>

#include "download/cache.h"
#include "support/files.h"
#include "support/json.h"
#include "tokenizer/files.h"

#include <algorithm>
#include <iterator>

namespace braid::download {
namespace {

FileNames files_of_index(const std::filesystem::path& index) {
  const nlohmann::json places = detail::parse_json_object(detail::read_text(index), index)["weight_map"];
  if (!places.is_object()) throw UsageError("'{}' has no weight_map", index.string());
  FileNames files;
  for (const nlohmann::json& place : places) {
    if (!place.is_string() || !is_plain_name(place.get<std::string>()))
      throw UsageError("'{}' names {}, which is not a file in its folder", index.string(), place.dump());
    files.insert(place.get<std::string>());
  }
  return files;
}

/// Whether `name` is that of a file of PyTorch's HuggingFaceStorageWriter, which writes no index.
bool is_unindexed_shard(const std::string& name) {
  return is_plain_name(name) && name.starts_with("shard-") && name.ends_with(".safetensors");
}

}  // namespace

std::vector<std::string> optional_files(Need need) {
  if (need == Need::Config) return {};
  std::vector<std::string> files = {kTokenizerFile, "tokenizer_config.json", "special_tokens_map.json",
                                    "added_tokens.json", "chat_template.jinja"};
  // A model cannot do without config.json, but a tokenizer can.
  files.emplace_back(need == Need::Weights ? "generation_config.json" : kConfigFile);
  return files;
}

FileNames small_files(const FileNames& names, Need need) {
  const std::vector<std::string> optional = optional_files(need);
  FileNames files;
  std::ranges::copy_if(names, std::inserter(files, files.end()), [&](const std::string& name) {
    return name == kConfigFile || std::ranges::count(optional, name) > 0 ||
           (need != Need::Config && is_tokenizer_file(name));
  });
  return files;
}

bool uses_index(const FileNames& names) { return names.contains(kIndexFile) && !names.contains(kSingleWeightsFile); }

FileNames weight_files(const FileNames& names, const std::filesystem::path& snapshot) {
  if (uses_index(names)) return files_of_index(snapshot / kIndexFile);
  if (names.contains(kSingleWeightsFile)) return {kSingleWeightsFile};
  FileNames shards;
  std::ranges::copy_if(names, std::inserter(shards, shards.end()), is_unindexed_shard);
  return shards;
}

}  // namespace braid::download
