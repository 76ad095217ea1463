#pragma once

#include <braid/nn/layer.h>
#include <braid/tensor_parallel/parallelize.h>

#include <cstdint>
#include <optional>

namespace braid {

/// Llama 3.1's stretching of RoPE to a longer context: slow rotations become `factor` times slower, fast ones stay.
struct RopeScaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_seq_len = 8192;
};

struct LlamaConfig {
  int64_t vocab_size = 0;
  int64_t dim = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;  ///< 0 for `heads`.
  int64_t head_dim = 0;  ///< 0 for `dim / heads`.
  int64_t ffn_dim = 0;
  double rope_theta = 500000;
  std::optional<RopeScaling> rope_scaling;
  double norm_eps = 1e-5;
  bool tied_head = false;  ///< `lm_head` uses the weight of `embed_tokens`.
  /// The row of `embed_tokens` that gets no gradient from the lookup, as with PyTorch's `padding_idx`.
  std::optional<int64_t> padding_token;
  int64_t seq_len = 0;  ///< Only for the layers' costs: the model runs at any length.

  /// This, with `kv_heads` and `head_dim` filled in. Throws UsageError if the dimensions make no model.
  LlamaConfig resolved() const;
};

/// The deferred layers `embed_tokens`, `layers.0`..., `norm` and `lm_head`, from tokens [batch, seq] to logits
/// [batch, seq, vocab_size]. Their costs are the FLOPs of a token's forward and backward pass. Parameters have Hugging
/// Face's names without `model.`, and no values until `initialize` or `Parameter::assign`.
Layers llama_layers(const LlamaConfig& config);

/// For `parallelize`. The model then returns sharded logits, for `parallel_cross_entropy`.
Plan llama_plan(const LlamaConfig& config, bool sequence_parallel = true);

}  // namespace braid
