#include "autograd/tape.h"
#include "kernels/cpu/kernels.h"
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <array>
#include <vector>

namespace braid::ops::detail::fused {
namespace {

/// The query, the key and the value, or their gradients, each [batch, seq, its heads, head_dim].
using Qkv = std::array<at::Tensor, 3>;

at::Tensor readable_heads(const at::Tensor& heads) { return widen(heads.stride(3) == 1 ? heads : heads.contiguous()); }

template <typename T>
cpu::Heads<T> heads_from(const at::Tensor& tensor, int64_t sequence, int64_t head) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr<float>() + sequence * tensor.stride(0) + head * tensor.stride(2), tensor.stride(1),
          tensor.stride(2)};
}

/// One attention, cut into tasks for the kernel. A task is a sequence's query heads that share a key head, or, if that
/// would leave threads idle, a single one of them.
class AttentionTasks {
 public:
  AttentionTasks(const Qkv& qkv, const at::Tensor& rope_table)
      : query_(readable_heads(qkv[0])),
        key_(readable_heads(qkv[1])),
        value_(readable_heads(qkv[2])),
        table_(rope_table.defined() ? rope_table.contiguous() : rope_table),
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
  void backward(const at::Tensor& grad, const at::Tensor& output, const at::Tensor& normalisers, Qkv grads) const {
    const auto grad_outputs = readable_heads(grad.reshape(query_.sizes()));
    const auto outputs = readable_heads(output.reshape(query_.sizes()));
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
      if (!terms[i].is_same(grads[i])) grads[i].copy_(terms[i].unflatten(2, {-1, sharing_}).sum(3));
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
    parallel_each(query_.size(0) * heads_ / task_heads_, task_heads_ * length * length * head_dim, [&](int64_t task) {
      const int64_t sequence = task * task_heads_ / heads_;
      const int64_t head = task * task_heads_ % heads_;
      body({length, head_dim, task_heads_, table_.defined() ? table_.const_data_ptr<float>() : nullptr,
            heads_from<const float>(query_, sequence, head), heads_from<const float>(key_, sequence, head / sharing_),
            heads_from<const float>(value_, sequence, head / sharing_)},
           sequence, head);
    });
  }

  at::Tensor query_, key_, value_, table_;
  int64_t heads_;
  int64_t sharing_;  // Query heads to a key head.
  int64_t task_heads_;
};

/// The output, in `shape`, and the normalisers.
std::vector<at::Tensor> attend(const Qkv& qkv, const at::Tensor& rope_table, at::IntArrayRef shape) {
  return taped("causal_attention", [&] {
    const auto output = at::empty(shape, at::kFloat);
    const auto normalisers = AttentionTasks(qkv, rope_table).forward(output.view(qkv[0].sizes()));
    return std::vector{output.to(qkv[0].scalar_type()), normalisers};
  });
}

Qkv unpack_heads(const at::Tensor& packed, int64_t heads, int64_t kv_heads) {
  const auto parts = packed.unflatten(2, {heads + 2 * kv_heads, -1}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
  return {parts[0], parts[1], parts[2]};
}

Gradients attention_backward(Backward& node, const at::Tensor& grad) {
  const Qkv qkv{node.saved(0), node.saved(1), node.saved(2)};
  Qkv grads;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (node.needs(i)) grads[i] = at::empty(qkv[i].sizes(), at::kFloat);
  }
  AttentionTasks(qkv, node.saved(3)).backward(grad, node.saved(4), node.saved(5), grads);
  Gradients results;
  for (const at::Tensor& wide : grads) results.push_back(wide.defined() ? wide.to(grad.scalar_type()) : wide);
  return results;
}

}  // namespace

at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& rope_table) {
  Recording recording("CausalAttentionBackward", {query, key, value});
  const auto results = attend({query, key, value}, rope_table, query.sizes());
  return recording.finish(results[0], {query, key, value, rope_table, results[0], results[1]}, attention_backward);
}

at::Tensor packed_causal_attention(const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                                   const at::Tensor& rope_table) {
  Recording recording("PackedCausalAttentionBackward", qkv);
  const Qkv parts = unpack_heads(qkv, heads, kv_heads);
  const auto results = attend(parts, rope_table, {qkv.size(0), qkv.size(1), heads * parts[0].size(3)});
  return recording.finish(results[0], {qkv, rope_table, results[0], results[1]},
                          [heads, kv_heads](Backward& node, const at::Tensor& grad) {
                            const auto packed = node.saved(0);
                            const auto grads = at::empty(packed.sizes(), at::kFloat);
                            AttentionTasks(unpack_heads(packed, heads, kv_heads), node.saved(1))
                                .backward(grad, node.saved(2), node.saved(3), unpack_heads(grads, heads, kv_heads));
                            return Gradients{grads.to(grad.scalar_type())};
                          });
}

}  // namespace braid::ops::detail::fused
