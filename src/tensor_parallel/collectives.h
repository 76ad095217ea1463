#pragma once

// The parts of `redistribute` that the styles call by themselves.

#include <braid/tensor_parallel/redistribute.h>

#include <vector>

namespace braid::detail {

/// Each rank's `length`. The call is collective, and a `CommCounter` does not count it.
std::vector<int64_t> exchange_lengths(int64_t length, const Group& group);

/// `redistribute` from shards whose `lengths` are known to a replicated tensor, which needs no exchange before it.
at::Tensor gather_shards(const at::Tensor& shard, int64_t dim, std::vector<int64_t> lengths, const Group& group);

/// Every rank's tensor, stacked in rank order, without a gradient.
at::Tensor stack_over_ranks(const Group& group, const at::Tensor& own);

/// `part` itself, with a backward that redistributes its gradient.
at::Tensor redistribute_gradient(const at::Tensor& part, Distribution from, Distribution to, const Group& group);

}  // namespace braid::detail
