#pragma once

/// \file
/// Counts collectives and their bytes, to test how much a program communicates.

#include <braid/comm/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace braid {

/// Counts the communication that this thread issues while the counter exists, like PyTorch's `CommDebugMode`. A
/// backward pass on the CPU is included. Several counters may exist at once, and each counts every operation.
/// Operations in a group of one rank are not counted, and neither are `Group::split` and `Group::all_gather_text`.
///
/// An operation counts with the bytes of its larger side: the outputs of an all-gather, the inputs of a reduce-scatter.
/// A gather or a scatter counts with the whole tensors on its root, and with the rank's own part elsewhere.
class CommCounter {
 public:
  /// The amount of communication of one kind.
  struct Tally {
    int64_t count = 0;  ///< The number of calls.
    int64_t bytes = 0;  ///< The bytes of all of those calls together.
    /// Whether the calls and the bytes are both equal.
    bool operator==(const Tally&) const = default;
  };
  /// A `Tally` for each pair of a group's name and an operation.
  using Tallies = std::map<std::pair<std::string, Operation>, Tally>;

  CommCounter();
  CommCounter(const CommCounter&) = delete;
  CommCounter& operator=(const CommCounter&) = delete;
  ~CommCounter();

  /// The number of calls of `operation` in the groups named `group`.
  int64_t count(std::string_view group, Operation operation) const;
  /// The bytes of the calls that `count` counts.
  int64_t bytes(std::string_view group, Operation operation) const;

  /// The calls and bytes of all operations in all groups.
  Tally total() const;

  /// The calls and bytes by group name and operation.
  const Tallies& tallies() const { return tallies_; }

  /// Forgets everything that has been counted so far.
  void reset() { tallies_.clear(); }

 private:
  friend class Group;
  static void record(const std::string& group, Operation operation, int64_t bytes);

  Tallies tallies_;
};

}  // namespace braid
