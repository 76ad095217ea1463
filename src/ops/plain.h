#pragma once

// Each operator in ATen operators alone: its definition, and what runs where there is no fused kernel. Arguments are
// already checked. Not part of the public interface.

#include <braid/ops/adamw.h>

#include <ATen/core/Tensor.h>

namespace braid::ops::detail::plain {

at::Tensor linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias, const at::Tensor& residual);
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps);
at::Tensor swiglu(const at::Tensor& gate_up);
at::Tensor rope(const at::Tensor& input, const at::Tensor& table);
at::Tensor causal_attention(at::Tensor query, at::Tensor key, at::Tensor value, const at::Tensor& rope_table);
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets);
at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets);
void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step);

}  // namespace braid::ops::detail::plain
