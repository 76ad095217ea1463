#pragma once

#include <braid/comm/group.h>

#include <cstdint>
#include <vector>

namespace braid {

/// How the ranks of a group hold one tensor between them.
struct Distribution {
  enum class Kind : uint8_t { Replicated, Sharded, Partial };

  Kind kind = Kind::Replicated;
  int64_t dim = 0;

  bool operator==(const Distribution&) const = default;
};

/// Each rank has all of it.
inline constexpr Distribution kReplicated{Distribution::Kind::Replicated};
/// It is the sum of what the ranks have.
inline constexpr Distribution kPartial{Distribution::Kind::Partial};
/// Each rank has a run of dimension `dim`, in rank order. The runs may differ in length, and be empty.
constexpr Distribution sharded(int64_t dim) { return {Distribution::Kind::Sharded, dim}; }

/// This rank's part of the same tensor in another distribution. New shards are `even_part`s. Collective, and
/// differentiable: the gradients are those of one process if every rank goes on to compute the same loss.
at::Tensor redistribute(const at::Tensor& part, Distribution from, Distribution to, const Group& group);

namespace detail {

/// Each rank's `length`. Collective, and not counted as traffic.
std::vector<int64_t> all_lengths(int64_t length, const Group& group);

/// `part` itself, with a backward that redistributes its gradient.
at::Tensor redistribute_gradient(const at::Tensor& part, Distribution from, Distribution to, const Group& group);

}  // namespace detail
}  // namespace braid
