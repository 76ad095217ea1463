#pragma once

#include <braid/nn/layer.h>
#include <braid/tensor_parallel/parallelize.h>

#include <cstdint>

namespace braid {

struct Gpt2Config {
  int64_t vocab_size = 50257;
  int64_t positions = 1024;
  int64_t dim = 768;
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t ffn_dim = 0;  ///< 0 for `4 * dim`.
  double embedding_dropout = 0.1;
  double attention_dropout = 0.1;
  double residual_dropout = 0.1;
  double norm_eps = 1e-5;
  bool tied_head = true;  ///< `lm_head` uses the weight of `wte`.
  int64_t seq_len = 0;    ///< Only for the layers' costs.

  /// This, with `ffn_dim` filled in. Throws UsageError if the dimensions make no model.
  Gpt2Config resolved() const;
};

/// The deferred layers `wte`, `wpe`, `h.0`..., `ln_f` and `lm_head`, from tokens [batch, seq] to logits. Those with
/// dropout read the named input `kSampleKeys`. Parameters have Hugging Face's names, but `c_attn` is three modules,
/// `q_proj`, `k_proj` and `v_proj`, and every matrix is [out, in].
Layers gpt2_layers(const Gpt2Config& config);

/// For `parallelize`. The model then returns sharded logits, for `parallel_cross_entropy`.
Plan gpt2_plan(const Gpt2Config& config, bool sequence_parallel = true);

}  // namespace braid
