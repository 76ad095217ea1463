#pragma once

// The computations under the operators' autograd formulas, once for each kind of device.
//
// An operator's source checks the arguments and holds the formula. The formula asks `kernels_for` for a `Kernels`, and
// calls it with checked, non-empty tensors while autograd and autocast are off. `Kernels` itself calls LibTorch's
// public operators. `CpuKernels` and `GpuKernels` derive from it, and override what they do better.

#include <braid/ops/adamw.h>
#include <braid/ops/ops.h>

#include "kernels/arguments.h"

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

namespace braid::ops::detail {

/// The query, the key and the value, or their gradients. Each is [batch, its positions, its heads, its width].
using Qkv = std::array<at::Tensor, 3>;

/// A normalisation over the last dimension.
struct Norm {
  bool centred;  ///< True for LayerNorm, which subtracts the mean, and false for RMSNorm.
  double eps;
  double weight_offset = 0;

  /// Returns the factors of the normalised input: the weight itself, or its sum with the offset in at least float32.
  at::Tensor gain(const at::Tensor& weight) const;
};

/// The additions to the residual stream around a norm. Each tensor may be undefined.
struct Additions {
  at::Tensor update = {};  ///< The norm's input is `input + update_scale * update`.
  double update_scale = 1;
  at::Tensor residual = {};  ///< It is added to the norm's output.
};

/// A kernel's result, and the tensors that only the same device's backward kernel interprets.
struct Forward {
  at::Tensor output;
  std::vector<at::Tensor> state = {};
};

/// Where sorting by expert puts each choice of each token. All are int64.
struct RowOrder {
  at::Tensor counts;  ///< [experts].
  at::Tensor places;  ///< [tokens, active]: the row of each choice, or -1.
  at::Tensor tokens;  ///< [tokens * active]: the token of each row, or -1 behind the sum of the counts.
};

/// Consecutive runs of a matrix's rows, one for each expert. Some rows may lie behind the last group.
struct RowGroups {
  std::vector<int64_t> sizes = {};  ///< Empty if only a GPU knows the groups, which then has the tensors below.
  at::Tensor ends = {};             ///< int32 [experts]: the row behind each group.
  at::Tensor is_empty = {};         ///< [experts, 1, 1].
  at::Tensor is_behind = {};        ///< [rows, 1]: whether a row is in no group.
};

AdamWFactors adamw_factors(const AdamWStep& step);

class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Whether formulas should recompute a result that is cheap or very wide, rather than keep it for backward.
  virtual bool prefers_recomputing() const { return false; }

  /// Computes `output = left @ right + addend`. Each factor has a stride of 1, and the rows of the other two are
  /// contiguous. The addend may be undefined, one row, or the output itself. Output and addend may be float32 although
  /// the factors are narrower.
  virtual void multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                        const at::Tensor& addend) const;

  /// The groups that `counts` make of the rows of `matrix`, for the next two kernels.
  virtual RowGroups row_groups(const at::Tensor& counts, const at::Tensor& matrix) const;

  /// Multiplies each group e of the rows of `left` by `right[e]`, and writes those rows of `output`, or `adds` to them.
  /// The product of a row in no group is zero. The strides are as `multiply` takes them.
  virtual void multiply_groups(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                               const RowGroups& groups, bool adds) const;

  /// Writes `left[group].T @ right[group]` to `total[e]` for each group e, or `adds` it. The rows of both factors are
  /// contiguous. `total` is contiguous, and may be float32 although the factors are narrower.
  virtual void sum_over_groups(const at::Tensor& total, const at::Tensor& left, const at::Tensor& right,
                               const RowGroups& groups, bool adds) const;

  /// `choices` [tokens, active] are contiguous.
  virtual RowOrder order_by_expert(const at::Tensor& choices, int64_t experts) const;

  /// Returns [tokens, dim]: the sums of the `rows` at `places` [tokens, n] times the float32 `weights` [tokens, n],
  /// plus `residual`. Places of -1 are skipped. The weights and the residual may be undefined.
  virtual at::Tensor sum_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                                 const at::Tensor& residual) const;

  /// Returns float32 [tokens, n]: the dot products of the `rows` at `places` [tokens, n] with their token's row of
  /// `others`, and 0 for a place of -1.
  virtual at::Tensor dot_rows_at(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& others) const;

  /// Returns `matrix.sum(0)`.
  virtual at::Tensor sum_rows(const at::Tensor& matrix) const;

  /// Adds each row of `grad` to the row of `total` [vocabulary, dim] that its token names, and returns `total`. An
  /// undefined `total` stands for zeros.
  virtual at::Tensor embedding_backward(at::Tensor total, const at::Tensor& grad, const at::Tensor& tokens,
                                        int64_t vocabulary, std::optional<int64_t> padding_row) const;

  virtual Forward norm(Norm kind, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) const;

  /// Returns the gradients of the input, the weight and the bias, where `wanted`. `weight` is defined only if the
  /// input's gradient is wanted.
  virtual std::array<at::Tensor, 3> norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                                  const at::Tensor& weight, at::TensorList state,
                                                  std::array<bool, 3> wanted) const;

  /// `norm` between its additions. Also returns the norm's input, after the update.
  virtual std::pair<Forward, at::Tensor> add_norm(Norm kind, const at::Tensor& input, const at::Tensor& weight,
                                                  const at::Tensor& bias, const Additions& additions) const;

  /// `norm_backward`, with `addend` added to the input's gradient unless it is undefined.
  virtual std::array<at::Tensor, 3> add_norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                                      const at::Tensor& weight, at::TensorList state,
                                                      std::array<bool, 3> wanted, const at::Tensor& addend) const;

  virtual at::Tensor gated(Gate gate, const at::Tensor& gate_up) const;
  virtual at::Tensor gated_backward(Gate gate, const at::Tensor& grad, const at::Tensor& gate_up) const;
  virtual at::Tensor gelu_tanh(const at::Tensor& input) const;
  virtual at::Tensor gelu_tanh_backward(const at::Tensor& grad, const at::Tensor& input) const;

  /// Applies RoPE, or with `inverse` undoes it.
  virtual at::Tensor rope(const at::Tensor& input, const at::Tensor& table, bool inverse) const;

  /// Whether `scaled_dot_product_attention` and its own derivative should run instead of the next two kernels.
  virtual bool prefers_plain_attention(const Qkv& qkv, const AttentionOptions& options) const;

  /// The output is contiguous.
  virtual Forward attention(const Qkv& qkv, const AttentionOptions& options) const;

  /// Fills those of `grads` that are defined. They have the dtype of `qkv`.
  virtual void attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                                  const Forward& forward, const Qkv& grads) const;

  /// Returns `cap * tanh(logits / cap)` for the contiguous matrix `logits`, whose memory the result may take.
  virtual at::Tensor soft_cap(const at::Tensor& logits, double cap) const;

  /// Returns three float32 statistics for each row of the matrix `logits`: the row's maximum, the sum of
  /// `exp(logit - maximum)`, and the logit of the row's target, which is 0 for kIgnoreIndex.
  virtual at::Tensor softmax_statistics(const at::Tensor& logits, const at::Tensor& targets) const;

  /// Returns the sum of the cross-entropies of the rows whose target is not kIgnoreIndex, as a float32 scalar.
  virtual at::Tensor sum_losses(const at::Tensor& statistics, const at::Tensor& targets) const;

  /// Returns `a * softmax(row) + b * one_hot(target)` for each row of `logits`, where (a, b) is that row of the float32
  /// `factors`. With a positive `cap`, the logits are a result of `soft_cap`, and the result is multiplied by that
  /// function's slope. With `may_overwrite`, the result may take the memory of the logits.
  virtual at::Tensor softmax_backward(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& statistics,
                                      const at::Tensor& factors, double cap, bool may_overwrite) const;

  /// Caps a chunk of logits if `cap` is positive, and writes its `softmax_statistics` into the contiguous `statistics`.
  /// Returns the gradient of `sum_losses` if `differentiates`, and otherwise the capped logits. The result may take the
  /// memory of the logits.
  virtual at::Tensor loss_chunk(const at::Tensor& logits, const at::Tensor& targets, double cap,
                                const at::Tensor& statistics, bool differentiates) const;

  /// The parameters and the moments are contiguous float32.
  virtual void adamw(std::span<const AdamWUpdate> updates) const;

  /// Returns one float64 sum for all of `tensors`.
  virtual at::Tensor sum_of_squares(at::TensorList tensors) const;
};

/// The `factors` with which `softmax_backward` gives the gradient of `sum_losses`.
at::Tensor loss_factors(const at::Tensor& targets);

/// The kernels for the device and dtype of `tensors`, of which all but the first may be undefined. Returns null if the
/// operator should run its plain form.
const Kernels* kernels_for(at::TensorList tensors);

}  // namespace braid::ops::detail
