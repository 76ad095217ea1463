#pragma once

// The differentiable operators of a transformer. Each is one dispatcher operator, `braid::<name>`, so a trace records
// it as one node. On the CPU, float32 and bfloat16 run fused kernels; all else runs a plain form made of ATen
// operators. Arguments that do not fit together throw UsageError.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace braid::ops {

/// While one exists, this thread's operators run their plain forms, and so do the backward passes that they record.
/// The plain forms are the reference for tests, and the ones to use for second derivatives.
class PlainScope {
 public:
  PlainScope();
  ~PlainScope();
  PlainScope(const PlainScope&) = delete;
  PlainScope& operator=(const PlainScope&) = delete;

  static bool active();
};

/// `input @ weight.T + bias + residual`, for `input` [..., in], `weight` [out, in], `bias` [out] and `residual`
/// [..., out]. The last two may be undefined. Where no hook or `autograd::grad` call could tell, the weight's gradient
/// is added to its `.grad` inside the matrix product.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {},
                  const at::Tensor& residual = {});

/// `linear(input, weight)` for each of `weights`, side by side in the last dimension of one tensor.
at::Tensor packed_linear(const at::Tensor& input, at::TensorList weights);

/// The rows of `weight` [vocabulary, dim] that the integers `tokens` [...] name, as [..., dim]. As in `linear`, the
/// gradient goes straight into `.grad`. The row `padding_row` gets none, as with PyTorch's `padding_idx`.
at::Tensor embedding(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row = {});

/// `input / sqrt(mean(input^2) + eps) * weight` over the last dimension.
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps);

/// `silu(gate) * up`, where `gate_up` [..., 2 * width] holds the two side by side.
at::Tensor swiglu(const at::Tensor& gate_up);

/// Rotates elements i and i + head_dim / 2 of each head of `input` [batch, seq, heads, head_dim] as a pair, which is
/// Hugging Face's convention. `table` is float32 [seq, head_dim]: for each position the cosines of its angles, then
/// their sines. See RopeTable.
at::Tensor rope(const at::Tensor& input, const at::Tensor& table);

/// Causal attention, scaled by 1 / sqrt(head_dim), of `query` [batch, seq, heads, head_dim] over `key` and `value`
/// [batch, seq, kv_heads, head_dim]; runs of heads / kv_heads query heads share a key head. The result has the query's
/// shape. With a `rope_table`, queries and keys are rotated first. Memory is linear in seq.
at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& rope_table = {});

/// `causal_attention` from `qkv` [batch, seq, (heads + 2 * kv_heads) * head_dim], as `packed_linear` writes it, to
/// [batch, seq, heads * head_dim].
at::Tensor packed_causal_attention(const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                                   const at::Tensor& rope_table = {});

/// The target that `cross_entropy` skips.
inline constexpr int64_t kIgnoreIndex = -100;

/// The *sum* of the negative log-likelihoods of the integers `targets` [...] under `logits` [..., classes], as a scalar
/// of at least float32's precision. It is 0 if every target is kIgnoreIndex.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets);

/// What `cross_entropy` is made of, as [..., 2] in at least float32: the log of the sum of each row's exponentials, and
/// its target's logit, or 0 for kIgnoreIndex.
at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets);

}  // namespace braid::ops
