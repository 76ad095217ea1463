#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace braid::detail {

/// The folders `root/step-N` of one run, as the rank that commits a checkpoint looks after them. No call is collective,
/// and any thread may make them.
class Series {
 public:
  Series(std::filesystem::path root, int64_t keep) : root_(std::move(root)), keep_(keep) {}

  std::filesystem::path root() const;
  void set_root(std::filesystem::path root);

  /// Notes that resuming has passed over the checkpoint of `step`. The next `tidy` records that in the folder.
  void mark_damaged(int64_t step);

  /// Whether `step` has a checkpoint that is not known to be damaged.
  bool has(int64_t step) const;

  /// Throws a UsageError if the series `has` a step after `step`.
  void refuse_later_steps(int64_t step) const;

  /// Removes what saves that were cut short have left behind, and records the damaged checkpoints.
  void tidy();

  /// Renames a damaged checkpoint of `step`, so that a new one can take its place.
  void make_room(int64_t step) const;

  /// Removes the checkpoints that are too old, now that `step` is saved.
  void remove_old(int64_t step);

  /// Tells `tidy` the name of this job's own `Staging` folder, which it then leaves alone.
  void keep_staging(std::string name);

 private:
  void remove_or_warn(std::filesystem::path doomed);

  mutable std::recursive_mutex mutex_;
  std::filesystem::path root_;
  int64_t keep_;
  std::string staging_;
  std::set<int64_t> damaged_;
  std::set<std::filesystem::path> not_removed_;
};

/// The entries of the folder `root`, which need not exist.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& root);

}  // namespace braid::detail
