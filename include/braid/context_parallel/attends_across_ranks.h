#pragma once

/// \file
/// The base of attention modules that need no hook under context parallelism.

#include <braid/comm/group.h>

#include <optional>

namespace braid {

/// An attention module of braid's that gathers keys and values by itself, once `ContextParallel` has given it a group.
class AttendsAcrossRanks {
 public:
  virtual ~AttendsAcrossRanks() = default;

  /// The ranks that hold the shards of the sequence. Unset without context parallelism.
  std::optional<Group> context_group;
};

}  // namespace braid
