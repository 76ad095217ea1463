#pragma once

#include "kernels/cpu/elements.h"
#include "kernels/cpu/rows.h"

#include <cstdint>

namespace braid::ops::cpu {

/// Some heads of one sequence. A head's elements at one position are contiguous.
template <typename Pointer>
struct Heads {
  Pointer data;
  int64_t position_stride = 0;
  int64_t head_stride = 0;

  Pointer at(int64_t position, int64_t head = 0) const {
    return data + (position * position_stride + head * head_stride);
  }
};

/// Causal attention of `heads` query heads over the one key and value head that they share, within one segment of
/// a row. The queries stand at the last positions of the keys. Every pointer is to the first query or the first key.
struct Attention {
  int64_t queries;
  int64_t keys;
  int64_t row_queries;  ///< The number of queries in the whole row.
  int64_t row_keys;
  int64_t head_dim;
  int64_t value_dim;
  int64_t heads;
  const float* rope_table;  ///< [keys, rotated], or null.
  int64_t rotated;          ///< How many leading elements of a head RoPE rotates: 0 without a table.
  Heads<Source> query, key, value;
  int64_t window;    ///< How many positions a query sees at most, its own included.
  float scale;       ///< The factor of the scores.
  float soft_cap;    ///< The bound of the scaled scores, or 0 for none.
  const bool* kept;  ///< [heads, row_queries, row_keys]: the weights that dropout keeps. Null for no dropout.
  float kept_scale;  ///< The factor of the kept weights.
  /// With pairs, the rotated queries and keys, the weights and their gradients are rounded to bfloat16 for each
  /// product.
  Arithmetic arithmetic;

  /// The position of the first query among the keys.
  int64_t query_offset() const { return keys - queries; }
};

struct AttentionGradients {
  Heads<Source> output;
  Heads<Target> query, key, value;  ///< Null where not wanted.
};

/// `normalisers` [heads, row_queries] carries the softmax from the forward pass to the backward pass.
void attention(const Attention& problem, const Heads<Target>& output, Normaliser* normalisers);

/// The key's and the value's gradients are sums with one term for each query head, added in order. A caller that passes
/// one head at a time, and adds the results in order, gets the same bits. With several heads, those two gradients must
/// be float32.
void attention_backward(const Attention& problem, const Heads<Source>& output, const Normaliser* normalisers,
                        const AttentionGradients& grads);

}  // namespace braid::ops::cpu
