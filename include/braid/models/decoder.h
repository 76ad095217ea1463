#pragma once

/// \file
/// braid's decoder-only transformer. docs/models.md shows how to use it, and how to add a family.

#include <braid/models/costs.h>
#include <braid/models/families.h>
#include <braid/models/rope.h>
#include <braid/models/routing.h>
#include <braid/nn/layer.h>
#include <braid/tensor_parallel/parallelize.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace braid {

/// DeepSeek's multi-head latent attention (MLA), in which keys and values are projected from one narrow vector. The
/// queries' and keys' heads are `DecoderConfig::head_dim` wide, of which the last `rope_dim` elements have RoPE.
/// Each head has its own key and value, and `Family::qkv_bias` is for the projections to the narrow vectors.
struct LatentAttention {
  int64_t query_rank = 0;  ///< The width of the queries' narrow vector, like `q_lora_rank`. 0 means a plain `q_proj`.
  int64_t key_value_rank = 0;  ///< The width of the keys' and values' narrow vector, like `kv_lora_rank`.
  int64_t rope_dim = 0;        ///< The width of the rotary key that all heads share, like `qk_rope_head_dim`.
  int64_t value_dim = 0;       ///< The width of one value head, like `v_head_dim`.
  bool interleaved = true;     ///< Whether RoPE rotates neighbouring elements as a pair, like `rope_interleave`.
  double norm_eps = 1e-6;      ///< The epsilon of the narrow vectors' norms, for which transformers has no setting.
};

/// One model: its sizes, its settings and its family.
struct DecoderConfig {
  int64_t vocab_size = 0;                   ///< The number of tokens: the rows of the embedding and of `lm_head`.
  int64_t dim = 0;                          ///< The width of the residual stream, like transformers' `hidden_size`.
  int64_t layers = 0;                       ///< The number of transformer blocks.
  int64_t heads = 0;                        ///< The number of query heads.
  int64_t kv_heads = 0;                     ///< The number of key and value heads. 0 stands for `heads`.
  int64_t head_dim = 0;                     ///< The width of one head. 0 stands for `dim / heads`.
  int64_t ffn_dim = 0;                      ///< The width inside the MLP, like transformers' `intermediate_size`.
  double rope_theta = 500000;               ///< The base of RoPE's frequencies.
  std::optional<RopeScaling> rope_scaling;  ///< How RoPE is stretched to a longer context, if it is.
  double norm_eps = 1e-5;                   ///< The epsilon of every norm.
  bool tied_head = false;                   ///< Whether `lm_head` uses the embedding's weight.
  /// The row of the embedding that gets no gradient from the lookup, as with PyTorch's `padding_idx`.
  std::optional<int64_t> padding_token;
  /// The length of the sequences that the model will be given. Only the layers' costs depend on it.
  int64_t seq_len = 0;
  /// The longest sequence that the model was made for. A family with learned positions needs it, and cannot run a
  /// longer sequence. A family with RoPE runs at any length.
  int64_t max_positions = 0;
  double embedding_dropout = 0;  ///< Applied after learned positions are added.
  double attention_dropout = 0;  ///< Applied to the attention weights.
  double residual_dropout = 0;   ///< Applied to the outputs of attention and of the MLP.
  Family family = kLlamaFamily;  ///< The architecture: one of the rows of families.h, or your own.

  /// How many positions a query of a sliding block sees, its own included. 0 means that no block slides.
  int64_t sliding_window = 0;
  std::vector<bool> sliding_blocks;  ///< For each block, whether it slides. Default: the family's pattern.
  std::vector<bool> rope_blocks;     ///< For each block, whether it has RoPE. Default: the family's pattern.
  std::optional<Rope> sliding_rope;  ///< The RoPE of sliding blocks, if it is not `rope()`.
  double rotary_fraction = 1;        ///< The share of a head's elements, from its start, that RoPE rotates.

  /// The factor of attention's scores. Default: 1 / sqrt(head_dim), in MLA times `RopeScaling::score_factor`.
  std::optional<double> attention_scale;
  /// With a cap c above 0, an attention score x becomes c * tanh(x / c).
  double attention_soft_cap = 0;
  double logit_soft_cap = 0;        ///< With a cap c above 0, a logit x becomes c * tanh(x / c).
  double embedding_multiplier = 1;  ///< Multiplies the output of the token embedding.
  double residual_multiplier = 1;   ///< Multiplies the outputs of attention and of the MLP.
  double logit_divisor = 1;         ///< Divides the logits, like Granite's `logits_scaling`.
  /// With a limit c above 0, queries, keys and values are clamped to [-c, c] before RoPE, like OLMoE's `clip_qkv`.
  double qkv_limit = 0;

  /// The coefficient of z-loss, for a decoder that ends in the loss: see `ops::linear_cross_entropy`.
  double z_loss = 0;

  std::optional<LatentAttention> latent_attention;  ///< Set if attention is MLA.
  std::optional<ExpertsConfig> experts;             ///< Set if any block has a mixture of experts for its MLP.

  /// The RoPE that `rope_theta` and `rope_scaling` describe.
  Rope rope() const { return {rope_theta, rope_scaling}; }
  /// How many elements of a head RoPE rotates. The config must be resolved.
  int64_t rotary_dim() const {
    return latent_attention ? latent_attention->rope_dim
                            : static_cast<int64_t>(static_cast<double>(head_dim) * rotary_fraction);
  }
  /// Whether `sliding_blocks` names any block.
  bool has_sliding_block() const { return std::ranges::count(sliding_blocks, true) > 0; }
  /// The sliding window of a block, or 0 if it has none. The config must be resolved.
  int64_t window_of(int64_t block) const { return sliding_blocks.at(block) ? sliding_window : 0; }
  /// Whether a block has a mixture of experts. The config must be resolved.
  bool is_routed(int64_t block) const { return experts && experts->routed_blocks.at(block); }

  /// Whether any dropout probability, or the routers' jitter, is above 0. The model then reads the named input
  /// `kSampleKeys`.
  bool has_dropout() const {
    return embedding_dropout > 0 || attention_dropout > 0 || residual_dropout > 0 ||
           (experts && experts->routing.jitter > 0);
  }

  /// Returns a copy with `kv_heads`, `head_dim` and the lists of blocks filled in. Throws a UsageError if the settings
  /// make no model.
  DecoderConfig resolved() const;
};

/// The named input from which a decoder that ends in the loss reads its targets: integers, [batch, seq].
inline constexpr const char* kTargets = "targets";

/// The optional named input that holds each token's position in its record, like transformers' `position_ids`: int64,
/// [batch, seq]. Positions count up from 0. Each 0 begins a segment, and a token attends only within its segment, so a
/// row of packed records has the results of those records run alone. Padding has the position 0 for each of its tokens.
/// Without this input, each row is one segment. The host reads the positions, so keep them on the CPU for a model on a
/// GPU.
inline constexpr const char* kPositions = "positions";

/// What a decoder's last layer, `lm_head`, computes.
enum class DecoderOutput : uint8_t {
  /// The logits, [batch, seq, vocab_size].
  Logits,
  /// The sum of the cross-entropies of the named input `kTargets`, without those that are `ops::kIgnoreIndex`. The head
  /// adds it to the loss (see `Layer::add_loss`), and holds only one chunk of the logits at a time. A head with a hook
  /// holds all of the logits, because the hook is given them.
  Loss,
};

/// Returns the model's deferred layers, which take tokens [batch, seq]: the embedding, learned positions if the family
/// has them, the blocks, the final norm and `lm_head`. A pipeline may also cut a block, before `<block>.mlp`. A layer's
/// `cost` is the FLOPs of one token's forward and backward pass.
///
/// Parameters have no values until `initialize` or `Parameter::assign`. Every embedding, norm and projection is a
/// `Hookable` module, and so is each block's `core_attention` (see attention.h).
///
/// A routed block also reads the optional named inputs `kTokenMask` and `kTargets`. With a coefficient above 0 it adds
/// to the loss its share of the mean of the blocks' `Routes::balance_loss` (see router.h).
Layers decoder_layers(const DecoderConfig& config, DecoderOutput output = DecoderOutput::Logits);

/// Returns the model's plan for `parallelize`. Under that plan, a model that ends in logits returns this rank's classes
/// only, for `parallel_cross_entropy`. A model that ends in the loss has the whole loss on every rank.
Plan decoder_plan(const DecoderConfig& config, bool sequence_parallel = true);

/// Returns the sizes and costs of the layers of a model that ends in the loss, with each block as its two parts. The
/// first kind is the embedding, and sliding attention and routed MLPs are kinds of their own. No layer is built.
std::vector<LayerKind> decoder_costs(const DecoderConfig& config);

}  // namespace braid
