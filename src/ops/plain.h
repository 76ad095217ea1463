#pragma once

// The operators' plain forms, made of differentiable ATen operators alone. A plain form defines its operator, and runs
// wherever `kernels_for` returns null. The arguments have been checked already.

#include "ops/kernels.h"

#include <ATen/core/Tensor.h>

#include <vector>

namespace braid::ops::detail::plain {

at::Tensor linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias, const at::Tensor& residual);
at::Tensor rms_norm(Norm kind, const at::Tensor& input, const at::Tensor& weight);
at::Tensor activate(Gate gate, const at::Tensor& input);
at::Tensor gated(Gate gate, const at::Tensor& gate_up);
/// Returns `cap * tanh(input / cap)`, or the input itself if the cap is 0.
at::Tensor soft_cap(const at::Tensor& input, double cap);
at::Tensor rope(const at::Tensor& input, const at::Tensor& table);
at::Tensor attention(const Qkv& qkv, const AttentionOptions& options);
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets);
at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets);
void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step);

// The parts of `attention`, which the kernels use too.

double score_scale(const at::Tensor& query, const AttentionOptions& options);

/// Whether query, key and value have one length and one width.
bool is_square(const Qkv& qkv);

/// Whether the attention `is_square`, and query i weighs exactly the keys 0 to i by the softmax of their uncapped
/// scores. LibTorch's fused kernels compute this case.
bool is_simply_causal(const Qkv& qkv, const AttentionOptions& options);

/// The rows of the options' RoPE table for `qkv[index]`. Undefined if that tensor is not rotated.
at::Tensor rope_rows(const Qkv& qkv, size_t index, const AttentionOptions& options);

/// Applies the options' RoPE table, if there is one, to the query and the key.
Qkv rotate(const Qkv& qkv, const AttentionOptions& options);

/// The queries [query, query + queries), and the keys [key, key + keys) that any of them may see.
struct QueryChunk {
  int64_t query, queries, key, keys;

  /// The chunk's positions of `qkv[index]`.
  at::Tensor part(const Qkv& qkv, size_t index) const {
    return index == 0 ? qkv[0].narrow(1, query, queries) : qkv[index].narrow(1, key, keys);
  }
};
std::vector<QueryChunk> query_chunks(int64_t queries, const AttentionOptions& options);

/// Attention for one chunk. `parts` are the chunk's positions of the rotated query, the rotated key and the value.
at::Tensor attend_chunk(const Qkv& parts, const QueryChunk& chunk, const AttentionOptions& options);

}  // namespace braid::ops::detail::plain
