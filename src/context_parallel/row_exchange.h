#pragma once

#include "ops/sequence_split.h"

#include <vector>

namespace braid::detail {

/// Gives each rank one span of a sequence that the ranks hold in shards, and returns the gradients of those spans. The
/// positions are the rows of each tensor. Either way is one all-to-all, so only the rows that are wanted travel, and
/// no backend adds anything: the sum has the same bits on all of them.
class RowExchange {
 public:
  /// Rows that are on their way.
  struct Pending {
    Future future;
    at::Tensor rows;  ///< Those from each rank, in rank order.
    at::Tensor sent;  ///< Held so that this thread frees it, at the same point of every step.
  };

  /// `wanted` has a span for each rank of `group`.
  RowExchange(const SequenceSplit& split, Group group, const std::vector<Span>& wanted);
  /// Every rank wants the whole sequence.
  RowExchange(const SequenceSplit& split, const Group& group);

  Pending start_gather(const at::Tensor& shard) const;
  /// Returns this rank's span, in order.
  at::Tensor finish_gather(const Pending& pending) const;

  /// `terms` has a row for each position of this rank's span.
  Pending start_return(const at::Tensor& terms) const;
  /// Adds every rank's terms, in rank order, to the rows of `total`, which has the shape of the shard.
  void finish_return(const Pending& pending, const at::Tensor& total) const;

 private:
  Pending start(const Tensors& parts, at::IntArrayRef output_rows, at::IntArrayRef input_rows) const;

  Group group_;
  std::vector<Span> sent_;  // The part of this rank's shard that each rank wants.
  std::vector<int64_t> sent_rows_;
  std::vector<int64_t> received_rows_;
  std::vector<int64_t> chunk_rows_;  // How many rows of this rank's span each chunk of the sequence has.
};

/// Returns the whole sequence from the ranks' shards along `dim`, with a backward that sums over the ranks in at least
/// float32. All of `shards` travel at once.
Tensors gather_whole(const Tensors& shards, int64_t dim, const SequenceSplit& split, const Group& group);

}  // namespace braid::detail
