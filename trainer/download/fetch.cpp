#include "download/fetch.h"

#include <braid/error.h>

#include "download/download.h"
#include "download/environment.h"
#include "support/console.h"
#include "tokenizer/files.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::download {
namespace {

/// What the cache holds of one commit, without asking the hub.
class CachedSnapshot {
 public:
  CachedSnapshot(const ModelCache& cache, std::string commit)
      : cache_(cache), commit_(std::move(commit)), known_(cache.known_files(commit_)) {}

  bool holds(const std::string& file) const {
    std::error_code absent;
    return exists(cache_.snapshot(commit_) / file, absent);
  }

  /// Whether the model may have the file, although the snapshot does not.
  bool may_lack(const std::string& file) const {
    return !holds(file) && (known_.contains(file) || !cache_.knows_about(commit_, file));
  }

  bool holds_weights() const {
    if (!holds(kConfigFile) || (uses_index(known_) && !holds(kIndexFile))) return false;
    const FileNames files = weight_files(known_, cache_.snapshot(commit_));
    return !files.empty() && std::ranges::all_of(files, [&](const std::string& file) { return holds(file); });
  }

  /// Whether a command can run on the snapshot, although a smaller file may be missing.
  bool is_usable(Need need) const {
    if (need == Need::Weights) return holds_weights();
    if (need == Need::Config) return holds(kConfigFile);
    return holds(kTokenizerFile) || (holds("vocab.json") && holds("merges.txt") && !may_lack(kTokenizerFile));
  }

  /// The smaller files that the model has and the snapshot lacks.
  FileNames missing(Need need) const {
    FileNames files = small_files(known_, need);
    std::erase_if(files, [&](const std::string& file) { return holds(file); });
    return files;
  }

  bool is_whole(Need need) const {
    const auto is_known = [&](const std::string& file) { return cache_.knows_about(commit_, file); };
    return is_usable(need) && missing(need).empty() && std::ranges::all_of(optional_files(need), is_known);
  }

 private:
  const ModelCache& cache_;
  std::string commit_;
  FileNames known_;
};

std::string download_unless_offline(const Request& request, const ModelCache& cache, Patience patience) {
  if (const std::string variable = offline_variable(); !variable.empty())
    throw Unavailable(
        "{0} forbids a download; unset {0}, or fill the cache where there is a network, as with: hf download {1}",
        variable, request.name);
  return download_files(request, cache, patience);
}

/// Downloads what a usable snapshot may lack, if the hub can be asked.
void try_to_complete(const Request& request, const ModelCache& cache, const CachedSnapshot& cached) {
  try {
    download_unless_offline(request, cache, Patience::Brief);
  } catch (const Error& obstacle) {
    FileNames missing = cached.missing(request.need);
    if (cached.may_lack(kTokenizerFile) && offline_variable().empty()) missing.insert(kTokenizerFile);
    // This file names the end token.
    if (cached.holds(kTokenizerFile) && cached.may_lack("tokenizer_config.json"))
      missing.insert("tokenizer_config.json");
    if (missing.empty()) return;
    detail::notice("warning: using '{}' from the cache without {}: {}", request.name, fmt::join(missing, ", "),
                   obstacle.what());
  }
}

}  // namespace

std::filesystem::path fetch(const Request& request) {
  Request exact = request;
  if (exact.revision.empty()) exact.revision = "main";
  if (!is_inner_path(exact.revision))
    throw UsageError("the revision must be a branch, a tag or a commit, not '{}'", exact.revision);
  const ModelCache cache(cache_folder(), request.name);

  bool is_partly_cached = false;
  if (const auto commit = request.commit.empty() ? cache.commit_of(exact.revision) : request.commit) {
    const CachedSnapshot cached(cache, *commit);
    if (cached.is_whole(request.need)) return cache.snapshot(*commit);
    is_partly_cached = cached.holds(kConfigFile) || cached.holds(kTokenizerFile);
    // A branch whose weights are in the cache stays at their commit.
    if (cached.is_usable(request.need) || cached.holds_weights()) exact.commit = *commit;
    if (cached.is_usable(request.need)) {
      exact.check_config = nullptr;
      try_to_complete(exact, cache, cached);
      return cache.snapshot(*commit);
    }
  }
  try {
    return cache.snapshot(download_unless_offline(exact, cache, Patience::Full));
  } catch (const Unavailable& obstacle) {
    const std::string& revision = request.commit.empty() ? request.revision : request.commit;
    throw UsageError("there is no folder '{}', and the Hugging Face cache '{}' {} a model of that name{}: {}",
                     request.name, cache_folder().string(), is_partly_cached ? "has only some files of" : "lacks",
                     revision.empty() ? "" : " at the revision " + revision, obstacle.what());
  }
}

}  // namespace braid::download
