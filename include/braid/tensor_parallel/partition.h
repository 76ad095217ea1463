#pragma once

/// \file
/// Rules that say which part of a dimension each rank holds.

#include <cstdint>
#include <functional>

namespace braid {

/// The indices from `start` up to `start + length`.
struct Range {
  int64_t start = 0;   ///< The first index in the range.
  int64_t length = 0;  ///< The number of indices, which may be 0.

  /// Whether the starts and the lengths are both equal.
  bool operator==(const Range&) const = default;
};

/// The part of a dimension of `length` that `rank` holds. The parts cover the dimension, and any two
/// of them are equal or disjoint.
using Partition = std::function<Range(int64_t length, int rank, int ranks)>;

/// Parts in rank order, of which the first are one longer where the ranks do not divide the length.
Range even_part(int64_t length, int rank, int ranks);

/// The partition of attention's query features, in which runs of `heads / kv_heads` query heads share a key and value
/// head. The ranks divide those runs. If there are fewer runs than ranks, several ranks divide the query heads of one
/// run.
Partition query_heads(int64_t heads, int64_t kv_heads);
/// The partition of the key and value features that goes with `query_heads`: each rank holds the key and value heads of
/// its query heads, so several ranks may hold the same head.
Partition key_value_heads(int64_t heads, int64_t kv_heads);

}  // namespace braid
