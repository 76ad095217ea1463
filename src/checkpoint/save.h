#pragma once

#include <braid/checkpoint/checkpoint.h>

#include "checkpoint/manifest.h"

namespace braid::detail {

/// The part of a checkpoint that one rank writes. A box that several ranks hold is in the share of only one.
class Share {
 public:
  /// This rank's boxes of the `entries` with those `names`. Without `copy`, they must not change until they are
  /// written.
  Share(const std::map<std::string, State::Entry>& entries, const std::vector<std::string>& names, bool copy,
        mode_t mode);

  /// Collective. The share that `assign_writers` gives this rank.
  static Share assign(const State& state, const Group& world, bool copy);

  /// One share of a checkpoint has its annotations.
  void annotate(std::map<std::string, std::string> annotations) { manifest_.annotations = std::move(annotations); }

  /// Writes the boxes into `folder`, as the file of `rank`. Returns the share's manifest.
  std::string write_file(const std::filesystem::path& folder, int rank);

  /// Writes the checkpoint `folder`: each rank writes its file, and rank 0 commits them. Collective.
  void write(const std::filesystem::path& folder, const Group& world);

 private:
  Manifest manifest_;
  NamedTensors boxes_;
  mode_t mode_;
};

/// Joins the manifests of all `shares`, whose files are in `partial`, and renames that to `folder`.
void commit(const std::vector<std::string>& shares, const std::filesystem::path& partial,
            const std::filesystem::path& folder, mode_t mode);

}  // namespace braid::detail
