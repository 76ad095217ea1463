#pragma once

#include "gpu/check.h"
#include "ops/kernels.h"

namespace braid::ops::detail {

/// Runs the kernels of src/kernels/cuda, cuBLAS's products, and cuDNN's attention or FlashAttention. Each of them runs
/// only on a GPU on which it has passed its check (checks.cpp). Otherwise, and for float16, the base class serves.
class GpuKernels final : public Kernels {
 public:
  void multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                const at::Tensor& addend) const override;
  RowGroups row_groups(const at::Tensor& counts, const at::Tensor& matrix) const override;
  void multiply_groups(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                       const RowGroups& groups, bool adds) const override;
  void sum_over_groups(const at::Tensor& total, const at::Tensor& left, const at::Tensor& right,
                       const RowGroups& groups, bool adds) const override;
  at::Tensor sum_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                         const at::Tensor& residual) const override;
  at::Tensor dot_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& others) const override;
  at::Tensor embedding_backward(at::Tensor total, const at::Tensor& grad, const at::Tensor& tokens, int64_t vocabulary,
                                std::optional<int64_t> padding_row) const override;
  std::pair<Forward, at::Tensor> add_norm(Norm kind, const at::Tensor& input, const at::Tensor& weight,
                                          const at::Tensor& bias, const Additions& additions) const override;
  std::array<at::Tensor, 3> add_norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                              const at::Tensor& weight, at::TensorList state,
                                              std::array<bool, 3> wanted, const at::Tensor& addend) const override;
  at::Tensor gated(Gate gate, const at::Tensor& gate_up) const override;
  at::Tensor gated_backward(Gate gate, const at::Tensor& grad, const at::Tensor& gate_up) const override;
  at::Tensor rope(const at::Tensor& input, const at::Tensor& table, bool inverse) const override;
  bool prefers_plain_attention(const Qkv& qkv, const AttentionOptions& options) const override;
  Forward attention(const Qkv& qkv, const AttentionOptions& options) const override;
  void attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                          const Forward& forward, const Qkv& grads) const override;
  at::Tensor softmax_statistics(const at::Tensor& logits, const at::Tensor& targets) const override;
  at::Tensor softmax_backward(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& statistics,
                              const at::Tensor& factors, double cap, bool may_overwrite) const override;
  at::Tensor loss_chunk(const at::Tensor& logits, const at::Tensor& targets, double cap, const at::Tensor& statistics,
                        bool differentiates) const override;
  void adamw(std::span<const AdamWUpdate> updates) const override;
  at::Tensor sum_of_squares(at::TensorList tensors) const override;

 private:
  /// One tensor [batch, seq, heads, head_dim] for `rotate`. Without a table, the input is only copied.
  struct Rotation {
    at::Tensor output;
    at::Tensor input;
    at::Tensor table;
  };

  /// Fills the outputs of up to three rotations, in one launch.
  void rotate(std::span<const Rotation> rotations, bool inverse) const;

  /// The query and the key after RoPE, and the value, as the fused attention kernels take them.
  Qkv rotated(const Qkv& qkv, const AttentionOptions& options) const;
};

struct GpuChecks {
  gpu::Check wide_products, norm, rope, gated, softmax, adamw, flash_attention, cudnn_attention;
  gpu::Check grouped_products, indexed_rows;
};
GpuChecks& gpu_checks();

/// Whether braid's kernel that `check` guards may take this tensor.
bool can_launch(gpu::Check& check, const at::Tensor& tensor);

/// Whether LibTorch's grouped product is one kernel on this GPU, rather than a loop that waits for the groups' sizes.
bool has_grouped_kernel(at::Device device, at::ScalarType dtype, int64_t experts);

/// Whether `scaled_dot_product_attention` would take cuDNN's kernel for causal attention on these tensors.
bool libtorch_prefers_cudnn(const Qkv& qkv);

}  // namespace braid::ops::detail
