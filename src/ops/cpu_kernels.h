#pragma once

#include "kernels/cpu/elements.h"
#include "ops/kernels.h"

namespace braid::ops::detail {

/// Runs the kernels of src/kernels/cpu on the intra-op threads. Those kernels sum in float32, and round a
/// bfloat16 result once. The order of every sum follows from the problem's
/// shape, and never from the number of threads.
class CpuKernels final : public Kernels {
 public:
  bool prefers_recomputing() const override { return true; }
  void multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                const at::Tensor& addend) const override;
  void multiply_groups(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                       const RowGroups& groups, bool adds) const override;
  void sum_over_groups(const at::Tensor& total, const at::Tensor& left, const at::Tensor& right,
                       const RowGroups& groups, bool adds) const override;
  RowOrder order_by_expert(const at::Tensor& choices, int64_t experts) const override;
  at::Tensor sum_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                         const at::Tensor& residual) const override;
  at::Tensor dot_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& others) const override;
  at::Tensor sum_rows(const at::Tensor& matrix) const override;
  at::Tensor embedding_backward(at::Tensor total, const at::Tensor& grad, const at::Tensor& tokens, int64_t vocabulary,
                                std::optional<int64_t> padding_row) const override;
  Forward norm(Norm kind, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) const override;
  std::array<at::Tensor, 3> norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                          const at::Tensor& weight, at::TensorList state,
                                          std::array<bool, 3> wanted) const override;
  at::Tensor gated(Gate gate, const at::Tensor& gate_up) const override;
  at::Tensor gated_backward(Gate gate, const at::Tensor& grad, const at::Tensor& gate_up) const override;
  at::Tensor gelu_tanh(const at::Tensor& input) const override;
  at::Tensor gelu_tanh_backward(const at::Tensor& grad, const at::Tensor& input) const override;
  at::Tensor rope(const at::Tensor& input, const at::Tensor& table, bool inverse) const override;
  bool prefers_plain_attention(const Qkv& /*qkv*/, const AttentionOptions& /*options*/) const override { return false; }
  Forward attention(const Qkv& qkv, const AttentionOptions& options) const override;
  void attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                          const Forward& forward, const Qkv& grads) const override;
  at::Tensor soft_cap(const at::Tensor& logits, double cap) const override;
  at::Tensor softmax_statistics(const at::Tensor& logits, const at::Tensor& targets) const override;
  at::Tensor sum_losses(const at::Tensor& statistics, const at::Tensor& targets) const override;
  at::Tensor softmax_backward(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& statistics,
                              const at::Tensor& factors, double cap, bool may_overwrite) const override;
  void adamw(std::span<const AdamWUpdate> updates) const override;
  at::Tensor sum_of_squares(at::TensorList tensors) const override;
};

/// The first element of a float32 or bfloat16 tensor. Null for an undefined tensor.
cpu::Target elements_of(const at::Tensor& tensor);

/// Makes every product of `CpuKernels` run on braid's own kernel, in float32 arithmetic.
void avoid_blas(bool avoids);

/// How braid's own kernels multiply factors of `dtype` on this processor.
cpu::Arithmetic arithmetic_for(at::ScalarType dtype);

/// Sets the arithmetic of bfloat16 factors, so that a test can run what another processor would choose.
void override_arithmetic(std::optional<cpu::Arithmetic> arithmetic);

/// `Kernels::multiply` on braid's own kernel, whether or not the BLAS is faster.
void tiled_product(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend);

}  // namespace braid::ops::detail
