#pragma once

#include <braid/comm/future.h>
#include <braid/comm/types.h>

#include "comm/header.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace braid::detail {

/// What an operation is for. Ranks whose tags differ disagree, even if their tensors are alike.
struct Tag {
  std::string name;
  int number = 0;  ///< Among the tags of its group.
};

/// One operation, as `Group` has checked it. A transport gets contiguous tensors.
struct Request {
  Operation operation = Operation::Barrier;

  /// The tensors that are written, and those that are only read. All-reduce and broadcast have only outputs. A reduce
  /// has only outputs on its root, and only inputs elsewhere. Only the root of a gather or a scatter has its wholes.
  Tensors outputs;
  Tensors inputs;

  Reduce reduce = Reduce::Sum;

  /// The root of a collective, or the other end of a send or a receive.
  int peer = 0;

  /// For an all-to-all, the bytes from each rank and to each rank.
  std::vector<int64_t> output_bytes;
  std::vector<int64_t> input_bytes;
  /// For an uneven all-gather, the row of the outputs at which each rank's part begins, and then their number of rows.
  std::vector<int64_t> row_offsets;

  /// If set, the transport calls it, in any thread, once the outputs are written and before the future is done.
  std::function<void()> finish;
  /// The further tensors that `finish` writes.
  Tensors finished;
  /// For a barrier or a transfer of nothing: the operation, carried by another transport, on which the ranks must
  /// agree.
  std::optional<Header> stands_for;
  std::shared_ptr<const Tag> tag;
  /// The operation in the rank's record.
  Record::Entry entry;

  /// The first element of `rank`'s part of a whole of `elements`. Parts follow `row_offsets`, or else are nearly equal.
  int64_t part_start(int64_t elements, int rank, int ranks) const {
    if (row_offsets.empty()) return elements * rank / ranks;
    return elements / std::max<int64_t>(row_offsets.back(), 1) * row_offsets[rank];
  }

  /// Whether the request is an all-gather with an input of another dtype than its output. Only a transport for GPUs
  /// gets such a request, and casts while it packs.
  bool casts_inputs() const {
    return operation == Operation::AllGather &&
           !std::ranges::equal(inputs, outputs, {}, &at::Tensor::scalar_type, &at::Tensor::scalar_type);
  }
};

constexpr bool is_transfer(Operation operation) { return operation == Operation::Send || operation == Operation::Recv; }

constexpr bool has_root(Operation operation) {
  return operation == Operation::Broadcast || operation == Operation::Reduce || operation == Operation::Gather ||
         operation == Operation::Scatter;
}

constexpr bool is_reduction(Operation operation) {
  return operation == Operation::AllReduce || operation == Operation::ReduceScatter || operation == Operation::Reduce;
}

/// The `row_offsets` of parts of these lengths.
inline std::vector<int64_t> offsets_of(at::IntArrayRef lengths) {
  std::vector<int64_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

/// Operations that end in the order in which they began: a group's collectives, or the transfers to or from one peer.
using LaneKey = std::pair<Operation, int>;
inline constexpr LaneKey kCollectives{Operation::Barrier, -1};

inline LaneKey lane_of(const Request& request) {
  return is_transfer(request.operation) ? LaneKey(request.operation, request.peer) : kCollectives;
}

/// Carries the traffic of one group of two or more ranks.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  /// Completes the pending collectives and sends, unless the session is abandoning them. Drops pending receives.
  virtual ~Transport() = default;

  /// Starts an operation without waiting for any peer. The future keeps the transport alive.
  virtual Future start(Request request) = 0;
};

}  // namespace braid::detail
