#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/data/data_set.h>
#include <braid/data/formats.h>

#include <algorithm>
#include <map>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [text](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

/// Whether the file describes or illustrates a data set, and is no part of it.
bool is_metadata(const fs::path& file) {
  const std::string name = detail::lowercase(file.filename().string());
  return is_one_of(fs::path(name).stem().string(), {"readme", "license", "licence", "citation"}) ||
         is_one_of(name, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}) ||
         is_one_of(content_extension(file), {".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".idx"}) ||
         name == "meta.pkl" || name.ends_with(kMaskEnding);
}

bool is_data(const fs::path& file) {
  return !is_metadata(file) &&
         is_one_of(content_extension(file), {".jsonl", ".ndjson", ".json", ".txt", ".csv", ".tsv", ".parquet", ".arrow",
                                             ".npy", ".bin", ".raw", ".tokens", ".zip", ".tar"});
}

/// "train", "validation" or "test", if a word in `name` says so. Otherwise empty.
std::string_view split_in_name(const fs::path& name) {
  const std::string text = detail::lowercase(name.string());
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find_first_of("/-._ 0123456789", start), text.size());
    const std::string_view word = std::string_view(text).substr(start, end - start);
    if (is_one_of(word, {"train", "training"})) return "train";
    if (is_one_of(word, {"validation", "valid", "val", "dev"})) return "validation";
    if (is_one_of(word, {"test", "testing", "eval", "evaluation"})) return "test";
  }
  return "";
}

/// The YAML at the top of a README, or as much of it as the file's first bytes hold.
std::string front_matter(const fs::path& readme) {
  std::string text = first_bytes(readme);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text.starts_with("---") ? text.substr(0, text.find("\n---")) : "";
}

// Without a card, the folder may be a manual or a source tree. Text files that name no split are then its prose.
bool holds_only_data(const fs::path& folder, const std::vector<fs::path>& files, bool has_train) {
  return std::ranges::all_of(files, [&](const fs::path& file) {
    const std::string extension = content_extension(file);
    if (is_metadata(file)) return true;
    if (extension == ".py") return has_train;  // A loading script.
    if (extension == ".txt") return has_train && !split_in_name(file.lexically_relative(folder)).empty();
    return is_data(file);
  });
}

}  // namespace

std::optional<DataSetSplit> find_split(const fs::path& folder, const std::vector<fs::path>& files, Split split) {
  const fs::path readme = folder / "README.md";
  const bool has_readme = std::ranges::find(files, readme) != files.end();
  std::map<std::string_view, std::vector<fs::path>> splits;
  for (const fs::path& file : files) {
    if (is_data(file)) splits[split_in_name(file.lexically_relative(folder))].push_back(file);
  }
  const bool has_train = splits.contains("train");
  // The folders of nanoGPT and llm.c have no README, and each of their files names its split.
  if (!has_readme && (!has_train || splits.size() == 1 || splits.contains(""))) return std::nullopt;
  const std::string card = has_readme ? front_matter(readme) : "";
  const bool is_card = (has_train && contains_any(card, {"\nlicense:", "\nlanguage:", "\ntags:"})) ||
                       contains_any(card, {"\nconfigs:", "\ndataset_info:", "\ntask_categories:", "\nsize_categories:",
                                           "\npretty_name:", "\nannotations_creators:"});
  if (splits.empty() || !(is_card || holds_only_data(folder, files, has_train))) return std::nullopt;

  // Without a card, a word such as "dev" in a few of the names need not mean a split.
  if (!is_card && splits.contains("")) {
    DataSetSplit all{"only"};
    std::ranges::copy_if(files, std::back_inserter(all.files), is_data);
    return all;
  }
  if (splits.size() == 1 && splits.contains("")) {
    if (!contains_any(card, {"split: val", "split: dev", "split: test", "split: eval"}))
      return DataSetSplit{"only", splits.at("")};
    throw UsageError("the data set in '{}' has several splits, but its files' names do not tell which; name the files",
                     folder.string());
  }
  const auto wanted = split == Split::Train ? std::vector{"train", ""} : std::vector{"validation", "test"};
  for (const std::string_view name : wanted) {
    if (splits.contains(name)) return DataSetSplit{std::string(name.empty() ? "train" : name), splits.at(name)};
  }
  throw UsageError("the data set in '{}' has no {} split; name the files to use, such as '{}'", folder.string(),
                   wanted.front(), splits.begin()->second.front().string());
}

}  // namespace braid::data
