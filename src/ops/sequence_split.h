#pragma once

#include <braid/comm/group.h>

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace braid::detail {

/// The positions [first, first + count).
struct Span {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  at::Tensor of(const at::Tensor& tensor, int64_t dim) const { return tensor.narrow(dim, first, count); }
};

/// How context parallelism cuts a sequence: into 2n chunks for n ranks, of which the first are one longer where 2n does
/// not divide the length. Rank r's *shard* is the chunk r followed by the chunk 2n - 1 - r. A causal query's work grows
/// with its position, so every shard has the same work.
struct SequenceSplit {
  Group group;
  int64_t length;   ///< That of the whole sequence.
  int64_t dim = 1;  ///< The sequence's dimension in the tensors that pass from layer to layer.

  /// The early chunk of a rank, and its late one.
  std::array<Span, 2> chunks(int rank) const;
  int64_t shard_length(int rank) const;
  int64_t own_length() const { return shard_length(group.rank()); }

  /// Where the positions of `span` that a rank has lie in its shard.
  Span in_shard(Span span, int rank) const;
  /// Where `span` of this rank's shard lies in the whole sequence: the part in each of the two chunks.
  std::array<Span, 2> in_whole(Span span) const;

  /// This rank's shard of `whole`, which has the whole sequence along `along`. Differentiable.
  at::Tensor own(const at::Tensor& whole, int64_t along) const;
};

}  // namespace braid::detail
