#include "data/saved_data_set.h"

#include "support/files.h"
#include "support/json.h"

#include <fnmatch.h>

#include <algorithm>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInfoFile = "dataset_info.json";
constexpr const char* kStateFile = "state.json";

nlohmann::json member_of(const fs::path& file, const char* name) {
  return detail::parse_json_object(detail::read_text(file), file).value(name, nlohmann::json());
}

}  // namespace

std::optional<SavedPart> saved_part(const fs::path& file) {
  const fs::path folder = file.parent_path();
  if (file.extension() != ".arrow" || !exists(folder / kInfoFile)) return std::nullopt;
  if (exists(folder / kStateFile)) {
    const nlohmann::json listed = member_of(folder / kStateFile, "_data_files");
    return SavedPart{std::ranges::count(listed, nlohmann::json{{"filename", file.filename().string()}}) > 0};
  }
  std::string name = file.stem();
  if (name.starts_with("cache-")) return SavedPart();
  constexpr std::string_view kShard = "-00000-of-00001";
  if (fnmatch(R"(*-?????-of-?????)", name.c_str(), 0) == 0) name.resize(name.size() - kShard.size());
  return SavedPart{true, name.substr(name.rfind('-') + 1)};
}

bool is_side_file(const fs::path& file) {
  const fs::path name = file.filename();
  return name == kInfoFile || name == "dataset_infos.json" || name == "dataset_dict.json" ||
         (name == kStateFile && exists(file.parent_path() / kInfoFile));
}

}  // namespace braid::data
