#pragma once

#include <braid/nn/dropout.h>
#include <braid/nn/hooked.h>
#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include <memory>
#include <string_view>

namespace braid {

/// Causal attention between its projections: RoPE, the KV cache of a `Decoding`, dropout, and `ops::attention`. It is a
/// module of its own so that a hook, or a style in a plan, can see and replace the queries, keys and values.
class CoreAttentionImpl : public torch::nn::Module {
 public:
  /// `rope` may be null. `dropout` is the probability of dropping an attention weight, and `dropout_stream` is the
  /// stream of the child module `dropout`, which draws the mask.
  explicit CoreAttentionImpl(std::shared_ptr<ops::RopeTable> rope, double dropout = 0,
                             std::string_view dropout_stream = {});

  /// `query` is [batch, seq, heads, head_dim], and so is the result. `key` and `value` are [batch, key_seq, kv_heads,
  /// head_dim], and the queries stand at the last `seq` of those positions. Without dropout, `sample_keys` may be
  /// undefined.
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const at::Tensor& sample_keys) const;

 protected:
  /// Returns the options that apply dropout to the weights of `heads` x `seq` queries over `key_seq` new keys.
  ops::AttentionOptions dropout_options(int64_t batch, int64_t heads, int64_t seq, int64_t key_seq,
                                        const at::Tensor& sample_keys) const;
  ops::RopeTable* rope() const { return rope_.get(); }

 private:
  std::shared_ptr<ops::RopeTable> rope_;
  Dropout dropout_;
};

/// `CoreAttentionImpl` with hooks, whose inputs are the four arguments of `forward`.
class CoreAttention : public HookedImpl<CoreAttentionImpl> {
 public:
  using HookedImpl::HookedImpl;

  /// Runs the module on `qkv` [batch, seq, (heads + 2 * kv_heads) * head_dim], as `ops::packed_linear` writes it, and
  /// returns [batch, seq, heads * head_dim]. Unless the module has a hook, `qkv` and its gradient are never split.
  at::Tensor forward_packed(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                            const at::Tensor& sample_keys = {});
};

}  // namespace braid
