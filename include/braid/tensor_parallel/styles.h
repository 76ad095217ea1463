#pragma once

#include <braid/tensor_parallel/partition.h>
#include <braid/tensor_parallel/redistribute.h>

#include <variant>

/// What a plan can do to a module. Distributions are those of its first input and of its output.
namespace braid {

/// A linear module keeps some of its output features: rows of `weight` and of `bias`. Its input is replicated, and its
/// output is sharded along the last dimension, unless it is gathered.
struct Colwise {
  Partition partition = even_part;
  bool gather_output = false;
};

/// A linear module keeps some of its input features, those of the `Colwise` modules before it: columns of `weight`. The
/// ranks' products are summed, and then `bias` is added.
struct Rowwise {
  Partition partition = even_part;
  Distribution output = kReplicated;
};

/// An embedding keeps some of its rows.
struct VocabularyParallel {
  Distribution output = kReplicated;
};

/// The output head keeps some of its classes, and the model returns only their logits, for `parallel_cross_entropy`.
struct LossParallel {};

/// A norm runs on a shard along `dim`, which it does not normalise over, and its output is gathered.
struct SequenceParallel {
  int64_t dim = 1;
  bool input_is_sharded = true;
};

/// A `braid::Dropout` whose input is a shard along `dim` draws that part of the whole tensor's mask.
struct ShardedDropout {
  int64_t dim = 1;
};

struct RedistributeInput {
  Distribution from;
  Distribution to;
};

struct RedistributeOutput {
  Distribution from;
  Distribution to;
};

using Style = std::variant<Colwise, Rowwise, VocabularyParallel, LossParallel, SequenceParallel, ShardedDropout,
                           RedistributeInput, RedistributeOutput>;

}  // namespace braid
