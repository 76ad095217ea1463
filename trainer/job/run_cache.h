#pragma once

#include "job/run_folder.h"

#include <nlohmann/json.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace braid::train {

/// What a run keeps in its folder to avoid reading its inputs again: facts about files, such as their checksums, and
/// the token files that it made from text. An index lists both. Only a file in that index is ever deleted.
///
/// A cache that is destroyed without a `commit` leaves the folder as it found it, except for large token files.
class RunCache {
 public:
  using Json = nlohmann::json;
  using Path = std::filesystem::path;

  /// The cache of the process that holds `folder`, which must outlive it.
  explicit RunCache(const RunFolder& folder);
  /// The cache in `output`, for a process that only reads it. `obstacle` is the message for a missing token file.
  RunCache(Path output, std::string obstacle);
  RunCache(const RunCache&) = delete;
  RunCache& operator=(const RunCache&) = delete;
  ~RunCache();

  /// Also uses the facts and the token files of the cache in `output`, which this cache only reads.
  void build_on(const Path& output);

  const Path& folder() const { return output_; }

  /// The result of `compute`, which depends on the contents of `files` alone. It is called only if one of the files may
  /// have changed since a fact of that `kind` was remembered for them.
  Json remember(std::string_view kind, const std::vector<Path>& files, const std::function<Json()>& compute);
  /// The checksum of a file's bytes.
  std::string checksum_of(const Path& file);

  /// Where the token file of that name is, or will be.
  Path token_file(const std::string& name) const;
  /// What `make` returned for that token file. Null if it has not been made.
  Json find_tokens(const std::string& name);
  /// Calls `make`, which writes that token file and describes it. Throws a UsageError if this process only reads.
  void make_tokens(const std::string& name, const std::function<Json()>& make);

  /// The facts that this process had to compute, and the call that gives them to the holder's cache.
  const Json& new_facts() const { return new_facts_; }
  void add_facts(const Json& facts);

  /// What rank 0 has read for this start alone, and passes on to the other ranks so that they need not read it.
  Json& shared() { return shared_; }

  /// Whether this process has made tokens, or read enough that the next start should be spared it.
  bool was_costly() const;
  /// Writes the index, if it has changed.
  void commit();
  /// Forgets and deletes what this process has not asked for, except for the files `in_use`, and commits.
  void prune(const std::vector<Path>& in_use);

 private:
  void write_index(const Json& index);
  void remove_tokens(const std::string& name) const;

  const RunFolder* held_ = nullptr;
  Path output_;
  std::string obstacle_;
  Path base_;
  Json base_tokens_ = Json::object();
  Json committed_;  // Null if there is no index.
  Json on_disk_;
  Json index_;
  Json used_;
  Json new_facts_ = Json::object();
  Json shared_ = Json::object();
  std::vector<std::string> made_;
  int64_t bytes_read_ = 0;
};

/// A run's cache, for a command that does not train. A folder that the command cannot hold is only read.
struct BorrowedCache {
  BorrowedCache() = default;
  BorrowedCache(const BorrowedCache&) = delete;
  BorrowedCache& operator=(const BorrowedCache&) = delete;
  ~BorrowedCache();

  void borrow(const std::filesystem::path& output);

  /// Only reads the run's cache, and so keeps no job out. New tokens go into a hidden folder, until this object is
  /// destroyed. That folder is in `output`, where all hosts see it, if it can be.
  void borrow_for_reading(const std::filesystem::path& output);

  std::optional<RunFolder> folder;
  std::optional<RunCache> cache;
  std::filesystem::path scratch;
};

}  // namespace braid::train
