#pragma once

/// \file
/// The differentiable operators of a transformer.
///
/// Each function is one dispatcher operator, `braid::<name>`, so a trace records it as one node. An operator has one
/// autograd formula, which calls the kernels of the tensors' device: braid's own or LibTorch's, for float32 and
/// bfloat16, and on GPUs for float16 too. Every operator also has a plain form, made of differentiable ATen operators,
/// which runs for all other dtypes and inside a PlainScope. Arguments that do not fit together throw UsageError.

#include <braid/ops/class_shard.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace braid::ops {

/// While a PlainScope exists, the operators that its thread calls run their plain forms, forward and backward. The
/// plain forms are the reference for tests. `create_graph`, and so a second derivative, needs them too.
class PlainScope {
 public:
  PlainScope();
  ~PlainScope();
  PlainScope(const PlainScope&) = delete;
  PlainScope& operator=(const PlainScope&) = delete;

  /// Whether the calling thread is inside a PlainScope.
  static bool active();

 private:
  bool was_active_;
};

/// The results of braid's CPU kernels do not depend on the number of intra-op threads. A matrix product, however, goes
/// to LibTorch's BLAS where that is faster, and the results of a BLAS do. After `set_reproducible(true)`, every product
/// of these operators on the CPU runs on braid's kernel. The setting holds for the whole process.
///
/// For the `device` kCUDA, the function turns on LibTorch's deterministic algorithms instead. Call it before the first
/// product on a GPU. braid's own kernels for GPUs always add in a fixed order.
void set_reproducible(bool enabled, at::DeviceType device = at::kCPU);

/// An operator compares each of its kernels with the plain form before it first uses that kernel on a GPU, and warns if
/// it must fall back to slower operators. This function makes all of those comparisons now, and returns the warnings as
/// sentences, in which any details of a failure follow a colon. The host waits for the GPU. Throws an Error if a kernel
/// crashes.
std::vector<std::string> check_gpu_kernels(at::Device device);

/// The instruction set that the CPU kernels use, such as "AVX2". `ATEN_CPU_CAPABILITY` limits it, as it does
/// LibTorch's.
std::string_view simd_target();

/// Returns `input @ weight.T + bias + residual`, for `input` [..., in], `weight` [out, in], `bias` [out] and `residual`
/// [..., out]. The bias and the residual may be undefined. The matrix product of the backward pass adds the weight's
/// gradient straight to the master weight's float32 gradient under `set_precision`, and otherwise, on the CPU, to the
/// weight's `.grad`. A gradient that a hook or an `autograd::grad` call has to see goes through autograd instead.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {},
                  const at::Tensor& residual = {});

/// Returns `linear(input, weight)` for each of `weights`, concatenated along the last dimension, plus `bias`. The bias
/// may be undefined, and otherwise has the width of the whole result.
at::Tensor packed_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias = {});

/// Returns `input + bias`, for `input` [..., dim] and `bias` [dim]. Unlike that of ATen's addition, the bias's gradient
/// does not depend on the number of threads.
at::Tensor add_bias(const at::Tensor& input, const at::Tensor& bias);

/// Looks up the integers `tokens` [...] in `weight` [vocabulary, dim], and returns [..., dim]. The weight's gradient
/// goes straight to its `.grad`, as in `linear`. The row `padding_row` gets no gradient, like PyTorch's `padding_idx`.
at::Tensor embedding(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row = {});

/// Returns `input / sqrt(mean(input^2) + eps) * (weight + weight_offset) + residual`, with the mean over the last
/// dimension. The offset, which is 1 in Gemma, is added in at least float32. The residual may be undefined.
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps, double weight_offset = 0,
                    const at::Tensor& residual = {});

/// Returns `sum = stream + update_scale * update`, and `rms_norm(sum)`. A GPU computes both in one kernel, and in one
/// more kernel the sum of their two gradients. To gain the latter alone, leave `update` undefined, and use the returned
/// sum in place of `stream`, whose memory it then shares.
std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& stream, const at::Tensor& update,
                                                const at::Tensor& weight, double eps, double weight_offset = 0,
                                                double update_scale = 1);

/// PyTorch's `layer_norm` over the last dimension. The bias may be undefined.
at::Tensor layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, double eps);

/// Returns `silu(gate) * up`, where `gate_up` [..., 2 * width] is the concatenation of `gate` and `up`.
at::Tensor swiglu(const at::Tensor& gate_up);

/// `swiglu` with `gelu_tanh` in place of `silu`.
at::Tensor geglu(const at::Tensor& gate_up);

/// PyTorch's `gelu` with `approximate="tanh"`.
at::Tensor gelu_tanh(const at::Tensor& input);

/// Applies rotary position embeddings to the first `rotary_dim` elements of each head of `input` [batch, seq, heads,
/// head_dim]. Elements i and i + rotary_dim / 2 rotate as a pair, which is Hugging Face's convention. `table` is
/// float32 [seq, rotary_dim], as RopeTable makes it: a position's row holds the cosines of its angles, and then their
/// sines. For packed records, the table is [batch, seq, rotary_dim].
at::Tensor rope(const at::Tensor& input, const at::Tensor& table);

/// Says which keys a query sees, besides the causal rule, and how their scores become weights.
struct AttentionOptions {
  /// A RoPE table with a row for each key: [key_seq, rotary_dim], or [batch, key_seq, rotary_dim]. If it is defined,
  /// queries and keys are rotated first.
  at::Tensor rope_table = {};
  /// The position of the first query among the keys. When decoding, this is the number of cached tokens.
  int64_t query_offset = 0;
  /// Integers [batch, key_seq]. If they are defined, a query sees only the keys whose integer equals that of its own
  /// position. For attention on a GPU, pass them on the CPU: the host must read them, and would wait for the GPU.
  at::Tensor segments = {};
  /// The size of a sliding window: a query sees only this many positions, its own included. 0 means no limit.
  int64_t window = 0;
  /// The factor of the scores. Default: 1 / sqrt(head_dim).
  std::optional<double> scale = {};
  /// If the cap is positive, a scaled score s becomes `soft_cap * tanh(s / soft_cap)`.
  double soft_cap = 0;
  /// Bool [batch, heads, seq, key_seq], true for the attention weights that dropout keeps. Undefined means no dropout.
  at::Tensor dropout_mask = {};
  /// The probability with which `dropout_mask` was drawn. The kept weights are divided by `1 - dropout`.
  double dropout = 0;
};

/// Causal attention of `query` [batch, seq, heads, head_dim] over `key` [batch, key_seq, kv_heads, head_dim] and
/// `value` [batch, key_seq, kv_heads, value_dim]. Returns [batch, seq, heads, value_dim]. Each run of heads / kv_heads
/// query heads shares one key and value head. `key_seq` must be at least `query_offset + seq`.
///
/// Memory is linear in the sequence's length, and the time is that of the keys inside a query's window and segment.
/// With a segment that is not one run of positions, the CPU runs LibTorch's kernels on one chunk of queries at a time,
/// and their results may depend on the number of threads. A GPU runs cuDNN's kernel or FlashAttention for bfloat16 and
/// float16 heads whose size 8 divides, with any window, and with segments that are each one run of positions. With a
/// soft cap, with dropout, with keys behind the last query, and in float32 with a window, segments, more keys than
/// queries or values of their own width, a GPU runs in chunks. A plain form that runs in chunks keeps every chunk's
/// scores for its backward pass.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& options = {});

/// `attention` on the layout that `packed_linear` writes: `qkv` is [batch, seq, (heads + 2 * kv_heads) * head_dim], and
/// the result is [batch, seq, heads * head_dim].
at::Tensor packed_attention(const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                            const AttentionOptions& options = {});

/// The target that the cross-entropy operators skip, like PyTorch's `ignore_index`.
inline constexpr int64_t kIgnoreIndex = -100;

/// Returns the *sum* of the cross-entropies of `logits` [..., classes] and the integers `targets` [...], as a scalar of
/// at least float32's precision. The sum is 0 if every target is kIgnoreIndex.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets);

/// Returns `cross_entropy(linear(input, weight), targets)`, but holds the logits of only one chunk of tokens at a time,
/// and computes no logit twice. If there are several chunks, the forward pass does most of the backward pass's work,
/// and keeps a float32 gradient of the weight until then. The CPU computes nothing for a token whose target is
/// kIgnoreIndex.
///
/// With a `shard`, `weight` holds some rows of the whole vocabulary's weight, and the call is collective. Every rank
/// passes the same input and targets, gets the whole sum, and needs that sum's whole gradient. The gradient of the
/// input is then this rank's term of a sum over the ranks. A trace cannot record the sharded form.
///
/// If `soft_cap` is positive, a logit x becomes `soft_cap * tanh(x / soft_cap)`.
///
/// If `z_loss` is positive, the gradients are those of the result plus `z_loss * logsumexp(logits)^2` for each token
/// that has a target. The result itself stays the cross-entropy, so that runs with and without z-loss compare.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& targets,
                                const std::optional<ClassShard>& shard = {}, double soft_cap = 0, double z_loss = 0);

/// Returns the two terms of each row's cross-entropy, as [..., 2] in at least float32. The first is the row's
/// `logsumexp`. The second is the logit of the row's target, or 0 if the target is kIgnoreIndex.
at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets);

}  // namespace braid::ops
