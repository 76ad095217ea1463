#pragma once

/// \file
/// The attention module of braid's decoder.

#include <braid/context_parallel/attends_across_ranks.h>
#include <braid/nn/dropout.h>
#include <braid/nn/hooked.h>
#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include <memory>
#include <optional>
#include <string>

namespace braid {

/// Causal attention between its projections: RoPE, the KV cache of a `Decoding`, dropout, and `ops::attention`. It is a
/// module of its own so that a hook, or a style in a plan, can see and replace the queries, keys and values.
class CoreAttentionImpl : public torch::nn::Module, public AttendsAcrossRanks {
 public:
  /// What stays the same in every call of one attention module.
  struct Settings {
    std::shared_ptr<ops::RopeTable> rope;  ///< Null for attention without RoPE.
    int64_t window = 0;                    ///< See `ops::AttentionOptions::window`.
    std::optional<double> scale;           ///< See `ops::AttentionOptions::scale`.
    double soft_cap = 0;                   ///< See `ops::AttentionOptions::soft_cap`.
    double dropout = 0;                    ///< The probability of dropping an attention weight.
    std::string dropout_stream;            ///< The stream of the child module `dropout`, which draws the mask.
  };

  /// Makes the module, which has no parameters.
  explicit CoreAttentionImpl(Settings settings);

  /// `query` is [batch, seq, heads, head_dim], and so is the result. `key` and `value` are [batch, key_seq, kv_heads,
  /// head_dim], and the queries stand at the last `seq` of those positions. Without dropout, `sample_keys` may be
  /// undefined. `positions` are those of packed records, as `kPositions` has them. Under `ContextParallel`, the query,
  /// the key and the value are shards, and `positions` are whole.
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const at::Tensor& sample_keys, const at::Tensor& positions = {}) const;

 protected:
  /// Returns the options for `heads` x `seq` queries over `key_seq` new keys, with a new mask if there is dropout.
  ops::AttentionOptions options(int64_t batch, int64_t heads, int64_t seq, int64_t key_seq,
                                const at::Tensor& sample_keys) const;
  /// Returns `options` with the segments and the RoPE rows of the records in `input` [batch, seq, ...].
  ops::AttentionOptions within_records(ops::AttentionOptions options, const at::Tensor& positions,
                                       const at::Tensor& input) const;
  /// The module's RoPE table, or null if it has none.
  ops::RopeTable* rope() const { return settings_.rope.get(); }

 private:
  at::Tensor attend_across_ranks(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                 const at::Tensor& sample_keys, const at::Tensor& positions) const;

  Settings settings_;
  Dropout dropout_;
};

/// `CoreAttentionImpl` with hooks, whose inputs are the first four arguments of `forward`, and then `positions` if
/// those are defined.
class CoreAttention : public HookedImpl<CoreAttentionImpl> {
 public:
  using HookedImpl::HookedImpl;

  /// Calls `CoreAttentionImpl::forward` inside the hooks.
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const at::Tensor& sample_keys, const at::Tensor& positions = {});

  /// Runs the module on `qkv` [batch, seq, (heads + 2 * kv_heads) * head_dim], as `ops::packed_linear` writes it, and
  /// returns [batch, seq, heads * head_dim]. Unless the module has a hook, `qkv` and its gradient are never split.
  at::Tensor forward_packed(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                            const at::Tensor& sample_keys = {}, const at::Tensor& positions = {});
};

}  // namespace braid
