#pragma once

// The operators on the CPU's kernels. Arguments are already checked, and `can_fuse` holds for them. The kernels compute
// in float32, so bfloat16 is widened on the way in and rounded once on the way out. Not part of the public interface.

#include <braid/ops/adamw.h>

#include <ATen/core/Tensor.h>

namespace braid::ops::detail::fused {

at::Tensor linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias, const at::Tensor& residual);
at::Tensor embedding(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row);
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps);
at::Tensor swiglu(const at::Tensor& gate_up);
at::Tensor rope(const at::Tensor& input, const at::Tensor& table);
at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& rope_table);
at::Tensor packed_causal_attention(const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                                   const at::Tensor& rope_table);
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets);
at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets);
at::Tensor sum_of_squares(const at::Tensor& tensor);

/// The parameter and the moments must be contiguous float32.
void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step);

/// `output = left @ right + addend` for float32 matrices, on our own kernel. Each factor has a stride of 1. `output`
/// and `addend` have contiguous rows; `addend` may be undefined, or `output` itself.
void tiled_product(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend);

}  // namespace braid::ops::detail::fused
