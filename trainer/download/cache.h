#pragma once

#include "download/selection.h"

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace braid::download {

/// Whether `text` is a whole commit hash, as opposed to a branch or a tag.
bool is_commit_hash(std::string_view text);

/// Whether `text` consists of that many lower-case hexadecimal digits.
bool is_hexadecimal(std::string_view text, size_t digits);

/// Whether `path` is relative, and stays inside any folder that it is appended to.
bool is_inner_path(std::string_view path);

/// Whether `name` is an inner path of one part.
bool is_plain_name(std::string_view name);

/// One model's part of the Hugging Face cache, in the layout of huggingface_hub:
///
///     models--OWNER--NAME/blobs/ETAG              a file's bytes, named after their hash
///     models--OWNER--NAME/snapshots/COMMIT/FILE   a relative link to the blob
///     models--OWNER--NAME/refs/REVISION           the commit of a branch or a tag
///     models--OWNER--NAME/.no_exist/COMMIT/FILE   an empty file, which says that the commit has no such file
///     models--OWNER--NAME/trees/COMMIT.json       the list of the commit's files, which braid only reads
///     .locks/models--OWNER--NAME/ETAG.lock        held by the process that downloads the blob
///
/// Callers pass only inner paths as files and revisions, and only plain names as commits and ETags.
class ModelCache {
 public:
  using Path = std::filesystem::path;

  ModelCache(const Path& cache, const std::string& name);

  Path blobs() const { return folder_ / "blobs"; }
  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  Path lock_file(const std::string& name) const { return locks_ / (name + ".lock"); }

  /// The commit that the cache has for `revision`.
  std::optional<std::string> commit_of(const std::string& revision) const;
  /// The files that the cache knows the commit to have, whether it holds them or not.
  FileNames known_files(const std::string& commit) const;
  /// Whether the cache can tell if the commit has `file`.
  bool knows_about(const std::string& commit, const std::string& file) const;

  /// Makes the folders of the blobs and the locks. Throws a UsageError if the cache cannot be written.
  void prepare_for_writing() const;
  void set_ref(const std::string& revision, const std::string& commit) const;
  void note_absent(const std::string& commit, const std::string& file) const;
  /// Adds the blob to the snapshot, as `file`.
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

 private:
  Path tree_file(const std::string& commit) const { return folder_ / "trees" / (commit + ".json"); }
  Path absence_note(const std::string& commit, const std::string& file) const {
    return folder_ / ".no_exist" / commit / file;
  }

  Path folder_;
  Path locks_;
};

}  // namespace braid::download
