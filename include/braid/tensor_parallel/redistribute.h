#pragma once

/// \file
/// Differentiable conversions between replicated, sharded and partial tensors.

#include <braid/comm/group.h>

#include <cstdint>
#include <vector>

namespace braid {

/// How the ranks of a group hold one tensor between them, as a DTensor's placement says.
struct Distribution {
  /// The three ways to hold a tensor, which are DTensor's `Replicate`, `Shard` and `Partial`.
  enum class Kind : uint8_t {
    Replicated,  ///< Each rank has the whole tensor.
    Sharded,     ///< Each rank has a run of the dimension `dim`.
    Partial,     ///< The tensor is the sum of the ranks' tensors.
  };

  Kind kind = Kind::Replicated;  ///< How the ranks hold the tensor.
  int64_t dim = 0;               ///< The dimension that is cut, if the tensor is sharded.
  bool is_sequence = false;      ///< See `sharded_sequence`.

  /// Whether all members are equal.
  bool operator==(const Distribution&) const = default;
};

/// Each rank has the whole tensor.
inline constexpr Distribution kReplicated{Distribution::Kind::Replicated};

/// The tensor is the sum of the ranks' tensors.
inline constexpr Distribution kPartial{Distribution::Kind::Partial};

/// Each rank has a run of dimension `dim`, in rank order. The runs may differ in length, and may be empty. The ranks
/// therefore exchange their lengths before they gather such a tensor.
constexpr Distribution sharded(int64_t dim) { return {Distribution::Kind::Sharded, dim}; }

/// `sharded(dim)` for a dimension that is cut into `even_part`s and keeps its length throughout a forward pass, as a
/// transformer's sequence does. The forward pass remembers that length, so its gathers need no exchange before them.
constexpr Distribution sharded_sequence(int64_t dim) { return {Distribution::Kind::Sharded, dim, true}; }

/// This rank's part of the same tensor in another distribution. New shards are `even_part`s. The call is collective and
/// differentiable: the gradients are those of one process if every rank then computes the same loss.
at::Tensor redistribute(const at::Tensor& part, Distribution from, Distribution to, const Group& group);

}  // namespace braid
