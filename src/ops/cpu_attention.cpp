// Deals the CPU's attention kernel to threads.

#include "kernels/cpu/kernels.h"
#include "ops/cpu_kernels.h"
#include "ops/dispatch.h"
#include "ops/plain.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

namespace braid::ops::detail {
namespace {

at::Tensor readable_heads(const at::Tensor& heads) { return widen(heads.stride(3) == 1 ? heads : heads.contiguous()); }

at::Tensor contiguous_if_defined(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

template <typename T>
cpu::Heads<T> heads_from(const at::Tensor& tensor, int64_t sequence, int64_t head) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr<float>() + sequence * tensor.stride(0) + head * tensor.stride(2), tensor.stride(1),
          tensor.stride(2)};
}

/// One attention, cut into tasks for the kernel. A task is a sequence's query heads that share a key head. If that
/// would leave threads idle, a task is a single query head. Both cuts add the same terms in the same order.
class AttentionTasks {
 public:
  AttentionTasks(const Qkv& qkv, const AttentionOptions& options)
      : query_(readable_heads(qkv[0])),
        key_(readable_heads(qkv[1])),
        value_(readable_heads(qkv[2])),
        table_(contiguous_if_defined(options.rope_table)),
        kept_(contiguous_if_defined(options.dropout_mask)),
        window_(options.window > 0 ? std::min(options.window, query_.size(1)) : query_.size(1)),
        soft_cap_(static_cast<float>(options.soft_cap)),
        scale_(static_cast<float>(plain::score_scale(query_, options))),
        kept_scale_(static_cast<float>(1 / (1 - options.dropout))),
        heads_(query_.size(2)),
        sharing_(heads_ / key_.size(2)),
        task_heads_(key_.size(0) * key_.size(2) < at::get_num_threads() ? 1 : sharing_) {}

  /// Fills the float32 `output`, and returns the normalisers that `backward` needs.
  at::Tensor forward(const at::Tensor& output) const {
    const auto normalisers = at::empty({query_.size(0), heads_, query_.size(1), 2}, at::kFloat);
    for_each([&](const cpu::Attention& problem, int64_t sequence, int64_t head) {
      cpu::attention(problem, heads_from<float>(output, sequence, head), normalisers_from(normalisers, sequence, head));
    });
    return normalisers;
  }

  /// Fills those of the float32 `grads` that are defined.
  void backward(const at::Tensor& grad, const at::Tensor& output, const at::Tensor& normalisers,
                const Qkv& grads) const {
    const auto grad_outputs = readable_heads(grad);
    const auto outputs = readable_heads(output);
    // Tasks that share a key head each write their own term of its gradients.
    Qkv terms = grads;
    for (const int i : {1, 2}) {
      if (grads[i].defined() && task_heads_ != sharing_) terms[i] = at::empty(query_.sizes(), at::kFloat);
    }
    const auto dense_normalisers = normalisers.contiguous();
    for_each([&](const cpu::Attention& problem, int64_t sequence, int64_t head) {
      cpu::attention_backward(
          problem, heads_from<const float>(outputs, sequence, head),
          normalisers_from(dense_normalisers, sequence, head),
          {heads_from<const float>(grad_outputs, sequence, head), heads_from<float>(terms[0], sequence, head),
           heads_from<float>(terms[1], sequence, head / task_heads_),
           heads_from<float>(terms[2], sequence, head / task_heads_)});
    });
    for (const int i : {1, 2}) {
      if (terms[i].is_same(grads[i])) continue;
      const auto by_head = terms[i].unflatten(2, {-1, sharing_}).unbind(3);
      grads[i].copy_(by_head[0]);
      for (int64_t head = 1; head < sharing_; ++head) grads[i].add_(by_head[head]);
    }
  }

 private:
  static cpu::Normaliser* normalisers_from(const at::Tensor& all, int64_t sequence, int64_t head) {
    return static_cast<cpu::Normaliser*>(all.data_ptr()) + (sequence * all.size(1) + head) * all.size(2);
  }

  template <typename Body>
  void for_each(const Body& body) const {
    const int64_t length = query_.size(1);
    const int64_t head_dim = query_.size(3);
    parallel_each(query_.size(0) * heads_ / task_heads_, task_heads_ * length * window_ * head_dim, [&](int64_t task) {
      const int64_t sequence = task * task_heads_ / heads_;
      const int64_t head = task * task_heads_ % heads_;
      body({.length = length,
            .head_dim = head_dim,
            .heads = task_heads_,
            .rope_table = table_.defined() ? table_.const_data_ptr<float>() : nullptr,
            .rotated = table_.defined() ? table_.size(1) : 0,
            .query = heads_from<const float>(query_, sequence, head),
            .key = heads_from<const float>(key_, sequence, head / sharing_),
            .value = heads_from<const float>(value_, sequence, head / sharing_),
            .window = window_,
            .scale = scale_,
            .soft_cap = soft_cap_,
            .kept = kept_.defined() ? kept_.const_data_ptr<bool>() + task * task_heads_ * length * length : nullptr,
            .kept_scale = kept_scale_},
           sequence, head);
    });
  }

  at::Tensor query_, key_, value_, table_, kept_;
  int64_t window_;
  float soft_cap_;
  float scale_;
  float kept_scale_;
  int64_t heads_;
  int64_t sharing_;  // The number of query heads that share a key head.
  int64_t task_heads_;
};

}  // namespace

Forward CpuKernels::attention(const Qkv& qkv, const AttentionOptions& options) const {
  if (!plain::is_square(qkv, options)) return Kernels::attention(qkv, options);
  const auto output = at::empty(qkv[0].sizes(), at::kFloat);
  const auto normalisers = AttentionTasks(qkv, options).forward(output);
  return {output.to(qkv[0].scalar_type()), {normalisers}};
}

void CpuKernels::attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                                    const Forward& forward, const Qkv& grads) const {
  if (!plain::is_square(qkv, options)) return Kernels::attention_backward(grad, qkv, options, forward, grads);
  fill_through_float(grads, [&](const Qkv& wide) {
    AttentionTasks(qkv, options).backward(grad, forward.output, forward.state[0], wide);
  });
}

}  // namespace braid::ops::detail
