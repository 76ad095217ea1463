#pragma once

/// \file
/// The base of modules whose weight tensor parallelism cuts along the vocabulary.

#include <braid/ops/class_shard.h>

#include <optional>

namespace braid {

/// A base for an embedding or an output head that must know which part of the vocabulary its weight has. An embedding
/// renumbers its padding row by the shard, and a head passes the shard to `ops::linear_cross_entropy`.
struct VocabularyShard {
  /// Empty while the weight is whole. `VocabularyParallel` and `LossParallel` set it when they cut the weight by rows.
  std::optional<ops::ClassShard> shard;
};

}  // namespace braid
