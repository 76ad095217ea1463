#pragma once

#include <braid/checkpoint/checkpoint.h>

#include "checkpoint/manifest.h"

namespace braid::detail {

/// The part of a checkpoint that one rank writes. A box that several ranks hold is in the share of only one.
///
/// Each rank offers its boxes to rank 0, which chooses the writers and tells each rank its own part. After writing,
/// each rank reports its checksums to rank 0, which commits the manifest. So the work is linear in the number of ranks.
class Share {
 public:
  /// Collective. Without `copy`, the state must not change until `write` returns.
  Share(const State& state, const Group& world, bool copy);

  /// Collective over a group of the same ranks.
  void write(const std::filesystem::path& folder, const Group& world);

 private:
  void write_file(const std::filesystem::path& path);

  Manifest manifest_;  // Has the boxes that this rank writes. Rank 0's also lists all other tensors, without boxes.
  NamedTensors boxes_;
  mode_t mode_;
};

}  // namespace braid::detail
