#include "context_parallel/sequence.h"

#include <braid/context_parallel/context_parallel.h>

#include "autograd/forward_context.h"
#include "autograd/opaque.h"
#include "context_parallel/row_exchange.h"
#include "tensor_parallel/collectives.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <numeric>

namespace braid {

void detail::check_sequence_dim(std::string_view user, const at::Tensor& tensor, int64_t dim) {
  if (dim >= -tensor.dim() && dim < tensor.dim()) return;
  throw UsageError("{} is to find the sequence in dimension {}, but its tensor has the shape {}; correct `dim`", user,
                   dim, tensor.sizes().vec());
}

std::shared_ptr<const detail::SequenceSplit> detail::running_split(std::string_view user, at::TensorList shards,
                                                                   int64_t dim, const Group& group) {
  const auto& split = forward_modes().sequence_split;
  if (!split || split->group != group) {
    throw UsageError(
        "{} is context-parallel, but the sequence has not been cut before it; give an earlier module the style "
        "ShardSequenceInput or ShardSequenceOutput in the same plan, and call the model through the braid::Layers that "
        "were parallelized",
        user);
  }
  for (const at::Tensor& shard : shards) {
    check_sequence_dim(user, shard, dim);
    if (shard.size(dim) == split->own_length()) continue;
    throw UsageError(
        "{} expects rank {}'s {} of the sequence's {} tokens in dimension {}, but got a tensor of shape {}; set the "
        "`dim` of ContextParallel to the sequence's, and use the style only for self-attention",
        user, group.rank(), split->own_length(), split->length, dim, shard.sizes().vec());
  }
  forward_modes().attended_across_ranks = true;
  return split;
}

at::Tensor sequence_positions(int64_t length, at::Device device) {
  const at::TensorOptions options = at::dtype(at::kLong).device(device);
  const detail::SequenceSplit* const split = detail::forward_modes().sequence_split.get();
  if (split == nullptr) return at::arange(length, options);
  if (length != split->own_length()) {
    throw UsageError("sequence_positions is asked for {} tokens, but rank {} has {} of the sequence's {}; pass {}",
                     length, split->group.rank(), split->own_length(), split->length, split->own_length());
  }
  return split->own(at::arange(split->length, options), 0);
}

at::Tensor shard_sequence(const at::Tensor& whole, const Group& group, int64_t dim) {
  detail::check_sequence_dim("shard_sequence", whole, dim);
  return group.size() == 1 ? whole : detail::SequenceSplit{group, whole.size(dim)}.own(whole, dim);
}

at::Tensor gather_sequence(const at::Tensor& shard, const Group& group, int64_t dim) {
  detail::check_sequence_dim("gather_sequence", shard, dim);
  if (group.size() == 1) return shard;
  const std::vector<int64_t> lengths = detail::exchange_lengths(shard.size(dim), group);
  const detail::SequenceSplit split{group, std::reduce(lengths.begin(), lengths.end())};
  for (int rank = 0; rank < group.size(); ++rank) {
    if (lengths[rank] == split.shard_length(rank)) continue;
    throw UsageError(
        "gather_sequence got the lengths {} in dimension {} from the ranks of '{}', but rank {}'s shard of {} tokens "
        "has {}; pass the dimension that was cut",
        lengths, dim, group.name(), rank, split.length, split.shard_length(rank));
  }
  const auto gather = [dim, split, group](const Tensors& shards) {
    return detail::gather_whole(shards, dim, split, group);
  };
  return detail::call_opaque(fmt::format("gather {} tokens along {}", split.length, dim), gather, {shard})[0];
}

}  // namespace braid
