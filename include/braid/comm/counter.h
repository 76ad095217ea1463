#pragma once

#include <braid/comm/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace braid {

/// Records the communication that this thread issues while the counter lives, a backward pass on the CPU included.
/// Counters nest, and each sees everything. Groups of one record nothing, nor do `split` and `all_gather_text`.
///
/// An operation's bytes are those of its whole tensors: the outputs of an all-gather, the inputs of a reduce-scatter.
class CommCounter {
 public:
  struct Tally {
    int64_t count = 0;
    int64_t bytes = 0;
    bool operator==(const Tally&) const = default;
  };
  using Tallies = std::map<std::pair<std::string, Operation>, Tally>;

  CommCounter();
  CommCounter(const CommCounter&) = delete;
  CommCounter& operator=(const CommCounter&) = delete;
  ~CommCounter();

  /// For one kind of operation on the groups named `group`.
  int64_t count(std::string_view group, Operation operation) const;
  int64_t bytes(std::string_view group, Operation operation) const;

  /// The sum over every group and kind.
  Tally total() const;

  /// What has been recorded, by group name and kind.
  const Tallies& tallies() const { return tallies_; }

  void reset() { tallies_.clear(); }

 private:
  friend class Group;
  static void record(const std::string& group, Operation operation, int64_t bytes);

  Tallies tallies_;
};

}  // namespace braid
