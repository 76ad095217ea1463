#include "data/inputs.h"

#include <braid/error.h>

#include "data/bin.h"
#include "data/card.h"
#include "data/data_set.h"
#include "data/formats.h"
#include "data/saved_data_set.h"
#include "data/walk.h"
#include "support/choices.h"

#include <fmt/ranges.h>

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <set>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_format(const fs::path& file, const Format& format, bool in_folder = false) {
  throw UsageError("'{}' is {}, which braid cannot train on; {}{}", file.string(), format.name, format.advice,
                   in_folder ? ". To leave it out, give a pattern in place of its folder" : "");
}

/// Spreadsheets save tab-separated tables as .txt.
bool begins_with_table_header(std::string_view text) {
  const std::string header = fmt::format("\t{}\t", detail::lowercase(text.substr(0, text.find_first_of("\r\n"))));
  const auto has = [&](const char* column) { return header.find(fmt::format("\t{}\t", column)) != std::string::npos; };
  return (has("prompt") && has("completion")) || (has("instruction") && has("output"));
}

/// Megatron names a pair of files by what comes before ".bin" and ".idx".
bool is_megatron_prefix(const fs::path& path) {
  std::error_code absent;
  return !exists(path, absent) && exists(fs::path(path) += ".idx", absent) && exists(fs::path(path) += ".bin", absent);
}

class Finder {
 public:
  explicit Finder(const FindOptions& options) : options_(options) {}

  void add(const fs::path& path, size_t source) {
    std::error_code reported_by_reading;
    const size_t before = listing_.inputs.size();
    const bool is_folder = is_directory(path, reported_by_reading);
    if (is_folder) {
      add_folder(path, source);
    } else if (!exists(path, reported_by_reading) && path.string().find_first_of("*?[") != std::string::npos) {
      for (const fs::path& file : files_matching(path, options_.is_output, skipped_)) add_file(file, source, false);
    } else {
      return add_file(is_megatron_prefix(path) ? fs::path(path) += ".bin" : path, source, true);
    }
    if (listing_.inputs.size() > before) return;
    std::vector<std::string> reasons = skipped_.notices();
    reasons.emplace_back(kGiveData);
    throw UsageError("'{}' {} no text and no tokens; {}", path.string(), is_folder ? "holds" : "matches",
                     fmt::join(reasons, "; "));
  }

  Listing finish() && {
    account_for_companions();
    if (listing_.inputs.empty())
      throw UsageError("there is no data: {}; {}", fmt::join(skipped_.notices(), "; "), kGiveData);
    const Input& first = listing_.inputs.front();
    for (const Input& input : listing_.inputs) {
      if ((input.kind == Input::Kind::Tokens) == (first.kind == Input::Kind::Tokens)) continue;
      throw UsageError("'{}' and '{}' mix text and tokens; give files of one kind", first.path.string(),
                       input.path.string());
    }
    mention_repeats();
    mention_records_read_as_text();
    mention_bare_tokens();
    for (std::string& notice : skipped_.notices()) listing_.notices.push_back(std::move(notice));
    return std::move(listing_);
  }

 private:
  struct Companion {
    fs::path path;
    Format format;
    bool named;
  };

  // A log is empty that `tee` has just opened, and must not count as a document.
  bool skips_as_empty(const fs::path& file, const Format& format) {
    const bool skips = options_.rules == Rules::Current && format.kind == Input::Kind::Text && is_empty(file);
    if (skips) skipped_.add("empty", file);
    return skips;
  }

  // A shell's `*` names these too.
  bool skips_as_side_file(const fs::path& file) {
    const bool skips = options_.rules == Rules::Current && is_side_file(file);
    if (skips) skipped_.add("the `datasets` package's description of a data set", file);
    return skips;
  }

  void add_file(const fs::path& file, size_t source, bool named) {
    if (skips_as_side_file(file)) return;
    const Format format = format_of(file, options_.rules);
    if (!named && skips_as_empty(file, format)) return;
    if (format.kind) return listing_.inputs.push_back({file, *format.kind, source});
    if (format.role != Format::Role::Companion) refuse_format(file, format);
    companions_.push_back({file, format, named});
  }

  // An archive is taken to be the data when it is larger than all that can be read beside it.
  void add_folder(const fs::path& folder, size_t source) {
    uintmax_t readable_bytes = 0;
    uintmax_t container_bytes = 0;
    fs::path container;
    const size_t before = listing_.inputs.size();
    for (const fs::path& file : wanted_files(folder)) {
      const Format format = format_of(file, options_.rules);
      if (skips_as_empty(file, format) || skips_as_side_file(file)) continue;
      if (format.kind) {
        listing_.inputs.push_back({file, *format.kind, source});
        if (detail::lowercase(file.stem().string()) != "readme") readable_bytes += file_size(file);
      } else if (format.role == Format::Role::Companion) {
        companions_.push_back({file, format, false});
      } else if (format.role == Format::Role::Data) {
        refuse_format(file, format, /*in_folder=*/true);
      } else {
        skipped_.add(format.name, file);
        if (format.role != Format::Role::Container) continue;
        container_bytes += file_size(file);
        if (container.empty()) container = file;
      }
    }
    if (container_bytes > readable_bytes)
      refuse_format(container, format_of(container, options_.rules), /*in_folder=*/true);
    // A card may have only keys that any README can have. Left alone, it is still not what the user meant.
    const fs::path readme = folder / "README.md";
    if (options_.rules == Rules::Current && listing_.inputs.size() == before + 1 &&
        listing_.inputs.back().path == readme && Card(readme).has_any({"license", "language", "tags"})) {
      listing_.inputs.pop_back();
      skipped_.add("a data set's card", readme);
    }
  }

  std::vector<fs::path> wanted_files(const fs::path& folder) {
    std::vector<fs::path> files = files_below(folder, options_.is_output, skipped_);
    if (options_.rules == Rules::Original) return files;
    const std::optional<DataSetSplit> split = find_split(folder, files, options_.split);
    if (!split) return files;
    const std::string reason = fmt::format("not in the {} split of the data set '{}'", split->name, folder.string());
    std::set<fs::path> used(split->files.begin(), split->files.end());
    for (const fs::path& file : split->files) used.insert({mask_path(file), index_path(file)});
    for (const fs::path& file : files) {
      if (!used.contains(file)) skipped_.add(reason, file);
    }
    return split->files;
  }

  // A shell's `*.npy` names the masks too, so a companion is in order wherever its tokens are among the inputs.
  void account_for_companions() {
    std::set<fs::path> used;
    const auto normal = [](const fs::path& path) { return absolute(path).lexically_normal(); };
    for (const Input& input : listing_.inputs) {
      if (input.kind == Input::Kind::Tokens)
        used.insert({normal(mask_path(input.path)), normal(index_path(input.path))});
    }
    for (const auto& [path, format, named] : companions_) {
      if (used.contains(normal(path))) continue;
      if (named) refuse_format(path, format);
      skipped_.add(fmt::format("{} whose tokens are not among the inputs", format.name), path);
    }
  }

  void mention_records_read_as_text() {
    const Input* json = nullptr;
    const Input* table = nullptr;
    for (const Input& input : listing_.inputs) {
      if (input.kind != Input::Kind::Text) continue;
      const std::string start = first_text(input.path);
      if (json == nullptr && start.starts_with("{\"")) json = &input;
      if (table == nullptr && begins_with_table_header(start)) table = &input;
    }
    if (json != nullptr) {
      listing_.notices.push_back(
          fmt::format("'{}' begins like JSON, but is read as plain text, with its keys and quotes; to read it as JSON "
                      "Lines, give it a name that ends in .jsonl",
                      json->path.string()));
    }
    if (table != nullptr) {
      listing_.notices.push_back(fmt::format(
          "'{}' begins like a table, but is read as plain text; to read its rows as records, give it a name "
          "that ends in .tsv",
          table->path.string()));
    }
  }

  void mention_bare_tokens() {
    const auto is_bare = [](const Input& input) {
      return content_extension(input.path) == ".bin" && !exists(index_path(input.path)) &&
             !has_llmc_header(first_bytes(input.path));
    };
    const auto found = std::ranges::find_if(listing_.inputs, is_bare);
    if (found == listing_.inputs.end()) return;
    listing_.notices.push_back(
        fmt::format("'{}' has no header and no .idx file, so it is read as nanoGPT's little-endian 16-bit tokens",
                    found->path.string()));
  }

  void mention_repeats() {
    std::map<std::pair<dev_t, ino_t>, const Input*> seen;
    std::string example;
    int64_t repeats = 0;
    for (const Input& input : listing_.inputs) {
      struct stat status{};
      if (stat(input.path.c_str(), &status) != 0) continue;
      const auto [earlier, is_new] = seen.try_emplace({status.st_dev, status.st_ino}, &input);
      if (!is_new && repeats++ == 0)
        example = fmt::format("'{}' is the same file as '{}'", input.path.string(), earlier->second->path.string());
    }
    if (repeats == 0) return;
    listing_.notices.push_back(fmt::format("{}, so the data holds it more than once{}", example,
                                           repeats > 1 ? fmt::format("; {} more files are repeats", repeats - 1) : ""));
  }

  const FindOptions& options_;
  Listing listing_;
  Skipped skipped_;
  std::vector<Companion> companions_;
};

}  // namespace

Listing find_inputs(const std::vector<fs::path>& paths, const FindOptions& options) {
  if (paths.empty()) throw UsageError("a corpus needs at least one file");
  Finder finder(options);
  for (size_t source = 0; source < paths.size(); ++source) finder.add(paths[source], source);
  return std::move(finder).finish();
}

fs::path mask_path(const fs::path& tokens) { return fs::path(tokens).replace_extension(kMaskEnding); }

fs::path index_path(const fs::path& tokens) { return fs::path(tokens).replace_extension(".idx"); }

}  // namespace braid::data
