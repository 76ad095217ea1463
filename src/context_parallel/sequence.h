#pragma once

#include "ops/sequence_split.h"

#include <memory>
#include <string_view>

namespace braid::detail {

/// The split of the running forward's sequence, for the module `user`, whose `shards` have the sequence along `dim`.
/// Throws a UsageError if the sequence has not been cut for the ranks of `group`, or if a tensor is not such a shard.
std::shared_ptr<const SequenceSplit> running_split(std::string_view user, at::TensorList shards, int64_t dim,
                                                   const Group& group);

/// Throws a UsageError unless `tensor` has the dimension `dim`, which is to be that of the sequence.
void check_sequence_dim(std::string_view user, const at::Tensor& tensor, int64_t dim);

}  // namespace braid::detail
