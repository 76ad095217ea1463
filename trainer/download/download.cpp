#include "download/download.h"

#include "download/blob.h"
#include "download/lock.h"
#include "support/console.h"
#include "support/progress_bar.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::download {
namespace {

std::string megabytes(int64_t bytes) {
  return fmt::format("{:.1f} MB", std::max(static_cast<double>(bytes) / 1e6, 0.1));
}

/// Throws a UsageError if the list of the model's files shows that braid cannot read the model.
void check_is_readable(const Request& request, const FileNames& names) {
  if (request.need == Need::Tokenizer) return;
  if (names.contains(kAdapterFile)) {
    throw UsageError(
        "'{}' is a PEFT adapter, which braid cannot apply; name its base model, or save the result of PEFT's "
        "merge_and_unload() in a folder",
        request.name);
  }
  if (!names.contains(kConfigFile))
    throw UsageError("'{}' has no config.json; choose a model in the format of transformers", request.name);
}

[[noreturn]] void refuse_weights(const Request& request, const FileNames& names) {
  const auto other = std::ranges::find_if(names, [](const std::string& name) {
    return name.starts_with("pytorch_model") || name.ends_with(".safetensors") || name.ends_with(".gguf");
  });
  throw UsageError(
      "'{}' has no model.safetensors and no index of such files{}; choose a revision that has them, or load the model "
      "with transformers and write a folder with save_pretrained",
      request.name, other == names.end() ? "" : fmt::format(", and braid does not read {}", *other));
}

/// The work of one process that holds the model's lock.
class Download {
 public:
  Download(const Request& request, const ModelCache& cache, Repository& repository)
      : request_(request), cache_(cache), repository_(repository), snapshot_(cache.snapshot(repository.commit())) {}

  /// The order of the steps lets `fetch` tell an interrupted download from a whole one: each batch of files appears in
  /// the snapshot only when all of it is there, and the weights appear last.
  void run(const FileNames& names) {
    if (names.contains(kConfigFile)) fetch_batch(missing({kConfigFile}));
    if (request_.check_config) request_.check_config(snapshot_ / kConfigFile);
    std::vector<RemoteFile> weights;
    if (request_.need == Need::Weights) {
      if (uses_index(names)) fetch_batch(missing({kIndexFile}));
      const FileNames files = weight_files(names, snapshot_);
      if (files.empty()) refuse_weights(request_, names);
      weights = missing(files);
    }
    const std::vector<RemoteFile> small = missing(small_files(names, request_.need));
    announce(small, weights);
    fetch_batch(small);
    for (const std::string& file : optional_files(request_.need)) {
      if (!names.contains(file)) cache_.note_absent(repository_.commit(), file);
    }
    // A commit that was resolved elsewhere may be older than the one that this cache has for the revision.
    if (request_.commit.empty() || !cache_.commit_of(request_.revision))
      cache_.set_ref(request_.revision, repository_.commit());
    fetch_batch(weights);

    progress_.reset();
    if (unchecked_.empty()) return;
    detail::notice("warning: the server gives no hash for these files, so only their size was checked: {}",
                   fmt::join(unchecked_, ", "));
  }

 private:
  std::vector<RemoteFile> missing(const FileNames& names) {
    std::vector<RemoteFile> files;
    for (const std::string& name : names) {
      if (std::error_code absent; !exists(snapshot_ / name, absent)) files.push_back(repository_.describe(name));
    }
    return files;
  }

  /// Checks that the files fit on the disk, and starts the progress bar.
  void announce(const std::vector<RemoteFile>& small, const std::vector<RemoteFile>& weights) {
    int64_t bytes = 0;
    for (const auto* files : {&small, &weights}) {
      for (const RemoteFile& file : *files)
        bytes += std::min(bytes_to_download(file, cache_.blobs()), INT64_MAX - bytes);
    }
    if (bytes == 0) return;
    std::error_code unknown;
    const auto disk = space(cache_.blobs(), unknown);
    if (!unknown && disk.capacity > 0 && std::cmp_less(disk.available, bytes)) {
      throw UsageError(
          "'{}' needs {} more, but only {} are free in '{}'; make room, or set HF_HUB_CACHE to another folder",
          request_.name, megabytes(bytes), megabytes(static_cast<int64_t>(disk.available)), cache_folder().string());
    }
    detail::notice("downloading {} of {}, at commit {:.7}, into '{}'", megabytes(bytes), request_.name,
                   repository_.commit(), cache_folder().string());
    if (shows_progress()) progress_.emplace("Downloading", bytes);
  }

  void fetch_batch(const std::vector<RemoteFile>& files) {
    for (const RemoteFile& file : files) {
      const detail::Descriptor lock = take_lock(cache_, file.etag, [&] {
        detail::ProgressBar::clear_line();
        detail::notice("waiting for another program that downloads {} of {}", file.path, request_.name);
      });
      download_blob(repository_, file, cache_.blobs(), [&](int64_t added) {
        if (progress_) progress_->show(done_ += added);
      });
      if (!file.has_hash()) unchecked_.push_back(file.path);
    }
    for (const RemoteFile& file : files) cache_.link(repository_.commit(), file.path, file.etag);
  }

  const Request& request_;
  const ModelCache& cache_;
  Repository& repository_;
  std::filesystem::path snapshot_;
  std::optional<detail::ProgressBar> progress_;
  int64_t done_ = 0;
  std::vector<std::string> unchecked_;
};

}  // namespace

std::string download_files(const Request& request, const ModelCache& cache, Patience patience) {
  Repository repository(request.name, request.commit.empty() ? request.revision : request.commit, patience);
  const FileNames names = repository.list_files(request.need);
  check_is_readable(request, names);
  cache.prepare_for_writing();
  // The blobs' locks alone would let several ranks each download some of the files, with a progress bar each.
  const detail::Descriptor lock = take_lock(cache, ".braid", [&] {
    if (request.commit.empty()) detail::notice("waiting for another process that downloads {}", request.name);
  });
  Download(request, cache, repository).run(names);
  return repository.commit();
}

}  // namespace braid::download
