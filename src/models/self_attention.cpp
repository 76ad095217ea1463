#include "models/self_attention.h"

#include <braid/error.h>

#include "autograd/tape.h"
#include "models/cost_terms.h"
#include "models/initialization.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail::decoder {
namespace {

/// Returns the most of `heads` that `partition` gives to a rank.
double most_heads(const Partition& partition, int64_t heads, const CostSettings& settings) {
  const auto ranks = static_cast<int>(settings.tp);
  int64_t most = 0;
  for (int rank = 0; rank < ranks; ++rank) most = std::max(most, partition(heads, rank, ranks).length);
  return static_cast<double>(most);
}

/// Returns how many keys a token sees, on average over a sequence.
double mean_keys_seen(int64_t window, int64_t seq_len) {
  if (window == 0 || window >= seq_len) return static_cast<double>(seq_len) / 2;
  const auto most = static_cast<double>(window);
  return most - (most * most / (2 * static_cast<double>(seq_len)));
}

/// Returns how many keys the two chunks of a context-parallel rank gather together, as a share of the sequence.
double gathered_share(int64_t window, const CostSettings& settings) {
  const double chunk = 1 / (2 * static_cast<double>(settings.cp));
  if (window == 0 || window >= settings.seq_len) return 1 + chunk;
  return std::min(2 * (chunk + (static_cast<double>(window) / static_cast<double>(settings.seq_len))), 1 + chunk);
}

/// The cost of `q_norm` and `k_norm`, over the `elements` of a token's queries and keys on this rank.
LayerCost qk_norm_cost(const DecoderConfig& config, const CostSettings& settings, double elements) {
  const Family::QkNorm kind = config.family.qk_norm;
  if (kind == Family::QkNorm::None) return {};
  const double weights = kind == Family::QkNorm::AllHeads ? elements : 2 * static_cast<double>(config.head_dim);
  LayerCost cost = Norm::cost(config, weights, elements);
  // `ShardedRmsNorm` also keeps each norm's output before it is corrected.
  if (kind == Family::QkNorm::AllHeads && settings.tp > 1) cost.kept[0] += elements;
  return cost;
}

}  // namespace

SelfAttention::SelfAttention(const DecoderConfig& config, int64_t block, const std::shared_ptr<ops::RopeTable>& rope)
    : family_name_(config.family.name),
      qk_norm_(config.family.qk_norm),
      head_dim_(config.head_dim),
      qkv_limit_(config.qkv_limit) {
  const Family& family = config.family;
  const std::string name = block_name(config, block);
  const int64_t width = config.heads * head_dim_;
  const int64_t kv_width = config.kv_heads * head_dim_;
  query_ = add_linear("q_proj", config.dim, width, kUsualInit, family.qkv_bias);
  key_ = add_linear("k_proj", config.dim, kv_width, kUsualInit, family.qkv_bias);
  value_ = add_linear("v_proj", config.dim, kv_width, kUsualInit, family.qkv_bias);
  // Unless RoPE, a norm or a limit comes between, the key's bias adds the same number to all of a query's scores, which
  // softmax ignores.
  key_->bias_has_no_effect =
      rope == nullptr && qk_norm_ == Family::QkNorm::None && config.attention_soft_cap == 0 && qkv_limit_ == 0;
  if (qk_norm_ != Family::QkNorm::None) {
    const bool each_head = qk_norm_ == Family::QkNorm::EachHead;
    query_norm_ = register_module("q_norm", std::make_shared<Norm>(config, each_head ? head_dim_ : width));
    key_norm_ = register_module("k_norm", std::make_shared<Norm>(config, each_head ? head_dim_ : kv_width));
  }
  const CoreAttention::Settings core{.rope = rope,
                                     .window = config.window_of(block),
                                     .scale = config.attention_scale,
                                     .soft_cap = config.attention_soft_cap,
                                     .dropout = config.attention_dropout,
                                     .dropout_stream = name + ".attn"};
  core_ = register_module("core_attention", std::make_shared<CoreAttention>(core));
  set_output(add_linear(family.names.attention_output, width, config.dim, residual_init(config, block),
                        family.attention_output_bias),
             config.residual_dropout, name + ".resid");
}

at::Tensor SelfAttention::hidden(const at::Tensor& x, const SideInputs& side) const {
  if (x.dim() != 3) {
    throw UsageError("{} takes a batch of sequences, [batch, seq], but got {} dimensions", family_name_, x.dim() - 1);
  }
  // Under tensor parallelism, the weights hold only some of the model's heads.
  const int64_t heads = query_->weight.size(0) / head_dim_;
  const int64_t kv_heads = key_->weight.size(0) / head_dim_;
  const at::Tensor qkv = project(x, {query_, key_, value_});
  const auto limited = [&](const at::Tensor& part) {
    return qkv_limit_ > 0 ? part.clamp(-qkv_limit_, qkv_limit_) : part;
  };
  if (qk_norm_ == Family::QkNorm::None)
    return core_->forward_packed(limited(qkv), heads, kv_heads, head_dim_, side.sample_keys, side.positions);

  const auto parts =
      qkv.unflatten(2, {heads + (2 * kv_heads), head_dim_}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
  const auto normalise = [&](Norm& norm, const at::Tensor& part) {
    return qk_norm_ == Family::QkNorm::EachHead ? norm.forward(part) : norm.forward(part.flatten(2)).view_as(part);
  };
  // In this order on every rank, because each norm may be a collective.
  const at::Tensor query = normalise(*query_norm_, parts[0]);
  const at::Tensor key = normalise(*key_norm_, parts[1]);
  return core_->forward(limited(query), limited(key), limited(parts[2]), side.sample_keys, side.positions).flatten(2);
}

LayerCost SelfAttention::core_cost(const DecoderConfig& config, int64_t block, const CostSettings& settings,
                                   const CoreSizes& sizes) {
  const auto [heads, queries, keys, values, outputs] = sizes;
  const double qkv = queries + keys + values;
  // A GPU writes the query and the key after RoPE. In float32, LibTorch's own derivative keeps them, with
  // the keys and the values repeated for each query head.
  const double rotated = settings.on_gpu ? queries + keys : 0;
  const bool keeps_rotated = settings.on_gpu && settings.element_bytes == 4 && settings.cp == 1;
  const double kept_rotated = keeps_rotated ? (keys < queries ? 3 : 2) * queries : 0;
  // Dropout's mask has a byte for each attention weight, which under context parallelism is only for gathered keys.
  const double per_weight = 1 / static_cast<double>(settings.element_bytes);
  const double gathered = settings.cp > 1 ? gathered_share(config.window_of(block), settings) : 0;
  const double mask_keys = static_cast<double>(settings.seq_len) * (settings.cp > 1 ? gathered / 2 : 1);
  const double weights = config.attention_dropout > 0 ? per_weight * heads * mask_keys : 0;
  // Backward holds a chunk's keys and values, their gradients and a copy to send, and the shard with its float32 sum.
  const double exchanged =
      settings.cp > 1
          ? (keys + values) * ((3 * static_cast<double>(settings.cp) * std::min(gathered, 1.0)) + 1 + (4 * per_weight))
          : 0;
  // Attention keeps its output, and two float32 statistics of each head's softmax.
  const double results = outputs + (2 * heads * 4 / static_cast<double>(settings.element_bytes));
  // Two products, each over the keys that a token sees.
  return {.attention_flops = 2 * (queries + outputs) * mean_keys_seen(config.window_of(block), settings.seq_len),
          .kept = {qkv + kept_rotated + results + weights, results, 0},
          .temporary = qkv + (2 * rotated) + outputs + static_cast<double>(config.dim) + weights + exchanged,
          .written = qkv + rotated + outputs + weights,
          .keys_and_values = (keys + values) * (settings.cp > 1 ? std::min(gathered, 1.0) : 1)};
}

LayerCost SelfAttention::cost(const DecoderConfig& config, int64_t block, const CostSettings& settings) {
  const auto head_dim = static_cast<double>(config.head_dim);
  const double heads = most_heads(query_heads(config.heads, config.kv_heads), config.heads, settings);
  const double queries = heads * head_dim;
  const double keys = most_heads(key_value_heads(config.heads, config.kv_heads), config.kv_heads, settings) * head_dim;
  const double qkv = queries + (2 * keys);
  const LayerCost inputs = input_cost(config, qkv, config.family.qkv_bias);
  const bool tapes_qkv = ops::detail::is_worth_taping(config.dim, static_cast<int64_t>(qkv));
  const double clamped = config.qkv_limit > 0 ? qkv : 0;
  const LayerCost between{.kept = {clamped, tapes_qkv ? qkv : 0, 0},
                          .written = clamped,
                          .recomputed_flops = tapes_qkv ? 0 : inputs.product_flops};
  return inputs + qk_norm_cost(config, settings, queries + keys) + between +
         core_cost(config, block, settings, {heads, queries, keys, keys, queries}) +
         output_cost(config, settings, queries, config.family.attention_output_bias);
}

}  // namespace braid::detail::decoder
