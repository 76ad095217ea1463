#pragma once

// The folder in which the survivors of a failed job put a checkpoint together. They have no leader, do not know who
// else is alive, and use only the operations that are atomic on NFS too: creating a file exclusively, and renaming.
//
// A checkpoint has a fixed number of *parts*. A rank claims a part, writes it, and then climbs a binary tree over the
// parts, by creating a file for each node. The first rank to reach a node stops there, so the one rank that passes the
// root knows that all parts are written, and commits them. Each step has its own claims and its own tree.
//
// The job creates the folder while it is sound, and no survivor ever does. Closing the folder therefore ends the save
// for all ranks, and keeps a rank that wakes up late from adding a checkpoint to a run that has been resumed.

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace braid::detail {

class Staging {
 public:
  explicit Staging(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// A name that no other job's folder has, and whether a name is such a one.
  static std::string new_name();
  static bool is_name(const std::string& name) { return name.starts_with(".failure-"); }

  bool is_open() const;

  /// Removes the folder. Returns false if another rank has done that.
  bool close() const;

  /// Whether any rank has called `claim` for `step`.
  bool has_begun(int64_t step) const;

  /// Returns true for the first rank to ask for that part.
  bool claim(int64_t step, int part) const;

  /// The folder for the files of the checkpoint, which exists after a `claim`.
  std::filesystem::path files(int64_t step) const;

  /// Stores the manifest of a part that is written. Returns true if all of the `parts` now are.
  bool finish(int64_t step, int part, int parts, const std::string& manifest, mode_t mode) const;

  /// The manifests of all parts.
  std::vector<std::string> manifests(int64_t step, int parts) const;

  /// Shows the other ranks that this one is at work.
  void beat() const;

  /// Waits for the folder to be closed, or for `is_over`. Returns false if no rank beats for some seconds.
  bool await(const std::function<bool()>& is_over = nullptr) const;

  /// Whether a rank has ever beaten.
  bool is_in_use() const;

 private:
  std::filesystem::path notes(int64_t step) const;
  std::string last_beat() const;

  std::filesystem::path folder_;
};

}  // namespace braid::detail
