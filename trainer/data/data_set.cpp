#include "data/data_set.h"

#include <braid/error.h>

#include "data/card.h"
#include "data/formats.h"
#include "data/saved_data_set.h"
#include "support/choices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

/// Whether the file describes or illustrates a data set, and is no part of it.
bool is_metadata(const fs::path& file) {
  const std::string name = detail::lowercase(file.filename().string());
  const bool has_records = content_extension(file) == ".jsonl" || content_extension(file) == ".parquet";
  return (is_one_of(fs::path(name).stem().string(), {"readme", "license", "licence", "citation"}) && !has_records) ||
         is_one_of(name, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}) ||
         is_one_of(content_extension(file), {".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".idx"}) ||
         name == "meta.pkl" || name.ends_with(kMaskEnding);
}

bool is_data(const fs::path& file) {
  return !is_metadata(file) &&
         is_one_of(content_extension(file),
                   {".jsonl", ".jsonlines", ".ndjson", ".json", ".txt", ".csv", ".tsv", ".parquet", ".arrow", ".arrows",
                    ".feather", ".npy", ".bin", ".raw", ".tokens", ".zip", ".tar"});
}

/// "train", "validation" or "test", if `word` means that. Otherwise empty.
std::string_view split_of_word(std::string_view word) {
  if (is_one_of(word, {"train", "training"})) return "train";
  if (is_one_of(word, {"validation", "valid", "val", "dev"})) return "validation";
  return is_one_of(word, {"test", "testing", "eval", "evaluation"}) ? "test" : "";
}

/// The split of a folder in `path` whose whole name is a split's word, or else that of the first such word in the
/// file's name, or else in the name of its nearest folder.
std::string_view split_in_name(const fs::path& path) {
  const fs::path lower = detail::lowercase(path.string());
  for (const fs::path& folder : lower.parent_path()) {
    if (const std::string_view split = split_of_word(folder.native()); !split.empty()) return split;
  }
  for (fs::path rest = lower; rest.has_filename(); rest = rest.parent_path()) {
    const std::string name = rest.filename();
    for (size_t start = 0, end = 0; start < name.size(); start = end + 1) {
      end = std::min(name.find_first_of("-._ 0123456789", start), name.size());
      if (const std::string_view split = split_of_word(name.substr(start, end - start)); !split.empty()) return split;
    }
  }
  return "";
}

/// Files by their split, which is empty if nothing tells it.
using Splits = std::map<std::string, std::vector<fs::path>, std::less<>>;

template <typename Wanted>
Splits splits_by_name(const fs::path& folder, const std::vector<fs::path>& files, const Wanted& is_wanted) {
  Splits splits;
  for (const fs::path& file : files) {
    if (is_wanted(file)) splits[std::string(split_in_name(file.lexically_relative(folder)))].push_back(file);
  }
  return splits;
}

/// Of the splits that a card's configurations give one file, one that is held out counts, or else the train split. A
/// name such as "train_sft" stands for the train split only if no other name of the card does.
std::string deciding_split(const std::set<std::string>& names, const Card& card) {
  for (const std::string_view split : {"validation", "test", "train"}) {
    const auto is_that = [split](const std::string& name) { return split_in_name(name) == split; };
    const auto own = std::ranges::find_if(names, is_that);
    if (own == names.end()) continue;
    const bool is_clear =
        split_of_word(detail::lowercase(*own)) == split || std::ranges::count_if(card.splits(), is_that) == 1;
    return is_clear ? std::string(split) : *own;
  }
  return *names.begin();
}

/// The card's own patterns come first. Where they leave it open, a file is data by its extension; if none has such an
/// extension, all are that are not metadata or a loading script.
Splits splits_under_card(const fs::path& folder, const std::vector<fs::path>& files, const Card& card) {
  const auto is_listed = [&](const fs::path& file) {
    return !is_metadata(file) && !card.splits_of(file.lexically_relative(folder)).empty();
  };
  const bool only_listed = card.lists_all_files() && std::ranges::any_of(files, is_listed);
  const bool has_data = std::ranges::any_of(files, is_data);
  Splits splits = splits_by_name(folder, files, [&](const fs::path& file) {
    if (only_listed || is_listed(file)) return false;
    return has_data ? is_data(file) : !is_metadata(file) && content_extension(file) != ".py";
  });
  for (const fs::path& file : files) {
    if (!is_listed(file)) continue;
    const std::string split = deciding_split(card.splits_of(file.lexically_relative(folder)), card);
    splits[card.splits().size() == 1 && split_in_name(split).empty() ? "" : split].push_back(file);
  }
  return splits;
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

/// Empty unless the `datasets` package has written all the data files. The folders of `save_to_disk` name its splits.
Splits splits_as_saved(const fs::path& folder, const std::vector<fs::path>& files) {
  Splits splits;
  for (const fs::path& file : files) {
    if (!is_data(file)) continue;
    const std::optional<SavedPart> part = saved_part(file);
    if (!part) return {};
    if (!part->is_listed) continue;
    const fs::path name = part->split.empty() ? file.lexically_relative(folder).parent_path() : fs::path(part->split);
    splits[std::string(split_in_name(name))].push_back(file);
  }
  return splits;
}

DataSetSplit wanted_split(const fs::path& folder, const Splits& splits, Split split) {
  const auto wanted = split == Split::Train ? std::vector{"train", ""} : std::vector{"validation", "test"};
  for (const std::string_view name : wanted) {
    if (splits.contains(name))
      return DataSetSplit{std::string(name.empty() ? "train" : name), splits.find(name)->second};
  }
  std::vector<std::string> others;
  for (const auto& [name, files] : splits)
    others.push_back(fmt::format("'{}' has '{}'", name.empty() ? "train" : name, files.front().string()));
  throw UsageError(
      "the data set in '{}' has no {} split; name the files to use, with a pattern. Its split {}, for example",
      folder.string(), wanted.front(), fmt::join(others, ", and "));
}

}  // namespace

std::optional<DataSetSplit> find_split(const fs::path& folder, const std::vector<fs::path>& files, Split split) {
  if (const Splits saved = splits_as_saved(folder, files); !saved.empty()) {
    if (saved.size() == 1 && saved.contains("")) return DataSetSplit{"only", saved.at("")};
    return wanted_split(folder, saved, split);
  }
  const fs::path readme = folder / "README.md";
  const bool has_readme = std::ranges::find(files, readme) != files.end();
  Splits splits = splits_by_name(folder, files, is_data);
  const bool has_train = splits.contains("train");
  // The folders of nanoGPT and llm.c have no README, and each of their files names its split.
  if (!has_readme && (!has_train || splits.size() == 1 || splits.contains(""))) return std::nullopt;
  const Card card = has_readme ? Card(readme) : Card();
  const bool is_card = (has_train && card.has_any({"license", "language", "tags"})) ||
                       card.has_any({"configs", "dataset_info", "task_categories", "size_categories", "pretty_name",
                                     "annotations_creators"});
  if (is_card) splits = splits_under_card(folder, files, card);
  if (is_card && splits.empty()) {
    throw UsageError("'{}' has a data set's card, but none of its data files; download them, or mend the links to them",
                     folder.string());
  }
  if (splits.empty() || !(is_card || holds_only_data(folder, files, has_train))) return std::nullopt;

  // Without a card, a word such as "dev" in a few of the names need not mean a split.
  if (!is_card && splits.contains("")) {
    DataSetSplit all{"only"};
    std::ranges::copy_if(files, std::back_inserter(all.files), is_data);
    return all;
  }
  if (splits.size() == 1 && splits.contains("")) {
    const auto is_held_out = [](const std::string& name) {
      return is_one_of(split_in_name(name), {"validation", "test"});
    };
    if (std::ranges::none_of(card.splits(), is_held_out)) return DataSetSplit{"only", splits.at("")};
    throw UsageError("the data set in '{}' has several splits, but its files' names do not tell which; name the files",
                     folder.string());
  }
  return wanted_split(folder, splits, split);
}

}  // namespace braid::data
