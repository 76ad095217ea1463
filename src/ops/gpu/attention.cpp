// Attention on a GPU: one launch applies RoPE to the query and the key, and cuDNN's kernel or FlashAttention follows.
//
// `scaled_dot_product_attention` has no window and no segments, and its derivative would keep the rotated tensors
// beside the projection that they came from. So the kernels beneath it are called directly. Backward rotates again, and
// one launch turns the three gradients into that of the packed projection.

#include "gpu/launch.h"
#include "ops/dispatch.h"
#include "ops/gpu/kernels.h"
#include "ops/plain.h"
#include "ops/segments.h"

#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>

#include <algorithm>
#include <optional>

namespace braid::ops::detail {
namespace {

/// The `Forward::state` of a fused kernel. The two tensors of random state are needed only as arguments. `Starts` and
/// `Longest` are a `Segmentation`, and `UsesCudnn` is a scalar on the CPU. Attention in chunks has no state.
enum AttentionState : uint8_t { Logsumexp, Seed, Offset, Starts, Longest, UsesCudnn };

/// FlashAttention has one width for all heads. Narrower ones are padded with zeros.
int64_t common_width(const Qkv& qkv) { return std::max(qkv[0].size(3), qkv[2].size(3)); }

at::Tensor padded_heads(const at::Tensor& heads, int64_t width) {
  return heads.size(3) == width ? heads : at::constant_pad_nd(heads, {0, width - heads.size(3)}).contiguous();
}

bool suits_fused_kernels(const Qkv& qkv, const AttentionOptions& options) {
  const int64_t width = common_width(qkv);
  // On some GPUs, FlashAttention has no backward for heads between 192 and 256.
  const bool has_usual_heads = width % 8 == 0 && (width <= 192 || width == 256);
  // FlashAttention's causal mask puts the last query at the last key.
  const bool ends_together = options.query_offset + qkv[0].size(1) == qkv[1].size(1);
  return at::isReducedFloatingType(qkv[0].scalar_type()) && has_usual_heads && ends_together && options.soft_cap == 0 &&
         !options.dropout_mask.defined();
}

bool can_use_flash(at::Device device) {
  return at::globalContext().userEnabledFlashSDP() && gpu_checks().flash_attention.passes(device);
}

bool can_use_cudnn(const Qkv& qkv, const AttentionOptions& options) {
  // LibTorch's choice does not know that a backward will follow, which cuDNN has only for the narrower heads.
  constexpr int64_t kWidestHead = 128;
  return plain::is_simply_causal(qkv, options) && qkv[0].size(3) <= kWidestHead &&
         !gpu_checks().flash_attention.is_running() && libtorch_prefers_cudnn(qkv) &&
         gpu_checks().cudnn_attention.passes(qkv[0].device());
}

/// What FlashAttention's variable-length form needs to know of the segments. Both are undefined without segments.
struct Segmentation {
  /// For the queries and then for the keys: the token at which each segment begins, with all rows end to end, and then
  /// the number of tokens. A segment that ends before the first query has no queries.
  at::Tensor starts;
  at::Tensor longest;  ///< A bound on the segments' lengths, as a scalar on the CPU.
};

/// Copies `starts` to `device`, unless the thread's last copy has those values and is still in use. The blocks of a
/// model thus share one copy for each microbatch.
at::Tensor shared_copy(std::vector<int32_t> starts, at::Device device) {
  thread_local std::vector<int32_t> last_starts;
  thread_local c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl> last_copy(
      at::Tensor().getIntrusivePtr());
  at::Tensor copy(last_copy.lock());
  if (copy.defined() && copy.device() == device && !copy.is_inference() && starts == last_starts) return copy;
  copy = send_to(at::tensor(starts), device);
  last_starts = std::move(starts);
  last_copy = copy.getIntrusivePtr();
  return copy;
}

/// Returns nothing if FlashAttention cannot take the segments.
std::optional<Segmentation> segmentation_of(const AttentionOptions& options, at::Device device) {
  if (!options.segments.defined()) return Segmentation();
  const auto runs = segment_runs(options.segments);
  // A grid has at most 65,535 blocks along the axis on which FlashAttention puts the segments.
  if (!runs || runs->size() >= UINT16_MAX) return std::nullopt;
  std::vector<int32_t> starts;
  for (const int64_t first : {options.query_offset, int64_t{0}}) {
    starts.push_back(0);
    for (const Segment& run : *runs) {
      const int64_t tokens = std::clamp<int64_t>(run.first + run.length - first, 0, run.length);
      starts.push_back(starts.back() + static_cast<int32_t>(tokens));
    }
  }
  // With a bound of 1, FlashAttention would assume that every segment has one query.
  const int64_t longest = std::max<int64_t>(std::ranges::max(*runs, {}, &Segment::length).length, 2);
  return Segmentation{shared_copy(std::move(starts), device), at::scalar_tensor(longest, at::kLong)};
}

/// The arguments that FlashAttention's forward and backward share.
struct FlashCall {
  FlashCall(const Qkv& qkv, const AttentionOptions& options, const Segmentation& segments)
      : queries(segments.starts.defined() ? segments.longest.item<int64_t>() : qkv[0].size(1)),
        keys(segments.starts.defined() ? queries : qkv[1].size(1)),
        width(common_width(qkv)),
        scale(plain::score_scale(qkv[0], options)) {
    if (segments.starts.defined()) {
      const auto both = segments.starts.chunk(2);
      std::tie(query_starts, key_starts) = std::pair(both[0], both[1]);
    }
    if (options.window > 0 && options.window < keys) std::tie(left, right) = std::pair(options.window - 1, 0);
  }

  /// The variable-length form takes [tokens, heads, head_dim].
  at::Tensor operator()(const at::Tensor& heads) const {
    return key_starts.defined() ? padded_heads(heads, width).flatten(0, 1) : padded_heads(heads, width);
  }
  /// Undoes `operator()` for a result of `shape`.
  at::Tensor restored(const at::Tensor& result, at::IntArrayRef shape) const {
    return result.reshape({shape[0], shape[1], shape[2], width}).narrow(3, 0, shape[3]);
  }
  bool is_causal() const { return !left; }

  at::Tensor query_starts, key_starts;
  int64_t queries;
  int64_t keys;
  int64_t width;
  double scale;
  std::optional<int64_t> left, right;  ///< The keys that a query sees before its own position, and after it.
};

Forward flash_forward(const Qkv& qkv, const AttentionOptions& options, const Segmentation& segments) {
  const FlashCall call(qkv, options, segments);
  const auto [output, logsumexp, seed, offset, debug_mask] =
      at::_flash_attention_forward(call(qkv[0]), call(qkv[1]), call(qkv[2]), if_defined(call.query_starts),
                                   if_defined(call.key_starts), call.queries, call.keys, /*dropout_p=*/0,
                                   call.is_causal(), /*return_debug_mask=*/false, call.scale, call.left, call.right);
  return {call.restored(output, with_width(qkv[0], qkv[2].size(3))).contiguous(),
          {logsumexp, seed, offset, segments.starts, segments.longest, at::scalar_tensor(false)}};
}

Qkv flash_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options, const Forward& forward) {
  const FlashCall call(qkv, options, {forward.state[Starts], forward.state[Longest]});
  const auto [of_query, of_key, of_value] = at::_flash_attention_backward(
      call(grad), call(qkv[0]), call(qkv[1]), call(qkv[2]), call(forward.output), forward.state[Logsumexp],
      call.query_starts, call.key_starts, call.queries, call.keys, /*dropout_p=*/0, call.is_causal(),
      forward.state[Seed], forward.state[Offset], call.scale, call.left, call.right);
  return {call.restored(of_query, qkv[0].sizes()), call.restored(of_key, qkv[1].sizes()),
          call.restored(of_value, qkv[2].sizes())};
}

/// cuDNN's kernel takes [batch, heads, seq, head_dim], with any strides.
at::Tensor swap_heads(const at::Tensor& heads) { return heads.transpose(1, 2); }

Forward cudnn_forward(const Qkv& qkv, const AttentionOptions& options) {
  const auto results = at::_scaled_dot_product_cudnn_attention(
      swap_heads(qkv[0]), swap_heads(qkv[1]), swap_heads(qkv[2]), /*attn_bias=*/{}, /*compute_log_sumexp=*/true,
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, plain::score_scale(qkv[0], options));
  return {swap_heads(std::get<0>(results)).contiguous(),
          {std::get<1>(results), std::get<6>(results), std::get<7>(results), at::Tensor(), at::Tensor(),
           at::scalar_tensor(true)}};
}

Qkv cudnn_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options, const Forward& forward) {
  const auto [of_query, of_key, of_value] = at::_scaled_dot_product_cudnn_attention_backward(
      swap_heads(grad), swap_heads(qkv[0]), swap_heads(qkv[1]), swap_heads(qkv[2]), swap_heads(forward.output),
      forward.state[Logsumexp], forward.state[Seed], forward.state[Offset], /*attn_bias=*/{}, /*cum_seq_q=*/{},
      /*cum_seq_k=*/{}, qkv[0].size(1), qkv[1].size(1), /*dropout_p=*/0, /*is_causal=*/true,
      plain::score_scale(qkv[0], options));
  return {swap_heads(of_query), swap_heads(of_key), swap_heads(of_value)};
}

}  // namespace

bool libtorch_prefers_cudnn(const Qkv& qkv) {
  const int64_t choice = at::_fused_sdp_choice(swap_heads(qkv[0]), swap_heads(qkv[1]), swap_heads(qkv[2]),
                                               /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{},
                                               /*enable_gqa=*/qkv[0].size(2) != qkv[1].size(2));
  return choice == static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

bool GpuKernels::prefers_plain_attention(const Qkv& qkv, const AttentionOptions& options) const {
  return plain::is_simply_causal(qkv, options) &&
         !(suits_fused_kernels(qkv, options) && (can_use_cudnn(qkv, options) || can_use_flash(qkv[0].device())));
}

Qkv GpuKernels::rotated(const Qkv& qkv, const AttentionOptions& options) const {
  Qkv result = qkv;
  std::vector<Rotation> rotations;
  for (size_t i = 0; i < qkv.size(); ++i) {
    const at::Tensor table = plain::rope_rows(qkv, i, options);
    // The fused kernels read 16 bytes at a time. cuDNN also lays its output out as the query.
    if (!table.defined() && gpu::has_packed_rows(qkv[i]) && (i > 0 || qkv[i].stride(1) >= qkv[i].stride(2))) continue;
    result[i] = qkv[i].new_empty(qkv[i].sizes());
    rotations.push_back({result[i], qkv[i], table});
  }
  rotate(rotations, /*inverse=*/false);
  return result;
}

Forward GpuKernels::attention(const Qkv& qkv, const AttentionOptions& options) const {
  if (suits_fused_kernels(qkv, options)) {
    if (can_use_cudnn(qkv, options)) return cudnn_forward(rotated(qkv, options), options);
    const at::Device device = qkv[0].device();
    const auto segments = segmentation_of(options, device);
    if (segments && can_use_flash(device)) return flash_forward(rotated(qkv, options), options, *segments);
  }
  return Kernels::attention(qkv, options);
}

void GpuKernels::attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                                    const Forward& forward, const Qkv& grads) const {
  if (forward.state.empty()) return Kernels::attention_backward(grad, qkv, options, forward, grads);
  const auto backward = forward.state[UsesCudnn].item<bool>() ? cudnn_backward : flash_backward;
  const bool is_readable = grad.is_contiguous() && gpu::has_packed_rows(grad);
  const Qkv of_rotated =
      backward(is_readable ? grad : grad.clone(at::MemoryFormat::Contiguous), rotated(qkv, options), options, forward);
  std::vector<Rotation> rotations;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].defined()) rotations.push_back({grads[i], of_rotated[i], plain::rope_rows(qkv, i, options)});
  }
  rotate(rotations, /*inverse=*/true);
}

}  // namespace braid::ops::detail
