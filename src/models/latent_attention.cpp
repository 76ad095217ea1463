#include "models/latent_attention.h"

#include <braid/error.h>

#include "autograd/tape.h"
#include "models/cost_terms.h"
#include "models/initialization.h"
#include "models/self_attention.h"

#include <ATen/ATen.h>

#include <cmath>

namespace braid::detail::decoder {
namespace {

double latent_score_scale(const DecoderConfig& config) {
  const double factor = config.rope_scaling ? config.rope_scaling->score_factor() : 1;
  return config.attention_scale.value_or(factor / std::sqrt(static_cast<double>(config.head_dim)));
}

/// The cost of a projection on this rank, whose output is not kept unless selective recomputation tapes it.
LayerCost latent_projection_cost(double in, double out, double biases = 0) {
  const bool is_taped = ops::detail::is_worth_taping(static_cast<int64_t>(in), static_cast<int64_t>(out));
  return {.parameters = (in * out) + biases,
          .product_flops = 2 * in * out,
          .kept = {0, is_taped ? out : 0, 0},
          .temporary = out,
          .written = out,
          .recomputed_flops = is_taped ? 0 : 2 * in * out};
}

/// The cost of the way from a narrow vector of `rank` elements, through its norm, to `out` features on this rank.
LayerCost widening_cost(const DecoderConfig& config, const CostSettings& settings, double rank, double out) {
  LayerCost norm = Norm::cost(config, rank, rank);
  // On the CPU the projection computes the norm's output again.
  if (settings.on_gpu) norm.kept[0] += rank;
  return norm + latent_projection_cost(rank, out);
}

}  // namespace

LatentSelfAttention::LatentSelfAttention(const DecoderConfig& config, int64_t block,
                                         const std::shared_ptr<ops::RopeTable>& rope)
    : family_name_(config.family.name), sizes_(config.latent_attention.value()), head_dim_(config.head_dim) {
  const Family& family = config.family;
  const std::string name = block_name(config, block);
  DecoderConfig with_own_eps = config;
  with_own_eps.norm_eps = sizes_.norm_eps;
  if (sizes_.query_rank > 0) {
    query_in_ = add_linear("q_a_proj", config.dim, sizes_.query_rank, kUsualInit, family.qkv_bias);
    query_norm_ = register_module("q_a_layernorm", std::make_shared<Norm>(with_own_eps, sizes_.query_rank));
    query_out_ = add_linear("q_b_proj", sizes_.query_rank, config.heads * head_dim_, kUsualInit, /*has_bias=*/false);
  } else {
    query_in_ = add_linear("q_proj", config.dim, config.heads * head_dim_, kUsualInit, /*has_bias=*/false);
  }
  const int64_t rank = sizes_.key_value_rank;
  key_value_in_ = add_linear("kv_a_proj_with_mqa", config.dim, rank + sizes_.rope_dim, kUsualInit, family.qkv_bias);
  key_value_norm_ = register_module("kv_a_layernorm", std::make_shared<Norm>(with_own_eps, rank));
  key_value_out_ = add_linear("kv_b_proj", rank, config.heads * (head_dim_ - sizes_.rope_dim + sizes_.value_dim),
                              kUsualInit, /*has_bias=*/false);
  const CoreAttention::Settings core{.rope = rope,
                                     .window = config.window_of(block),
                                     .scale = latent_score_scale(config),
                                     .soft_cap = config.attention_soft_cap,
                                     .dropout = config.attention_dropout,
                                     .dropout_stream = name + ".attn"};
  core_ = register_module("core_attention", std::make_shared<CoreAttention>(core));
  set_output(add_linear(family.names.attention_output, config.heads * sizes_.value_dim, config.dim,
                        residual_init(config, block), family.attention_output_bias),
             config.residual_dropout, name + ".resid");
}

at::Tensor LatentSelfAttention::heads_of(const at::Tensor& rotary, const at::Tensor& rest) const {
  const at::Tensor halves =
      sizes_.interleaved ? rotary.unflatten(3, {sizes_.rope_dim / 2, 2}).transpose(3, 4).flatten(3) : rotary;
  return at::cat({halves.expand({-1, -1, rest.size(2), -1}), rest}, 3);
}

at::Tensor LatentSelfAttention::hidden(const at::Tensor& x, const SideInputs& side) const {
  if (x.dim() != 3) {
    throw UsageError("{} takes a batch of sequences, [batch, seq], but got {} dimensions", family_name_, x.dim() - 1);
  }
  const int64_t rope_dim = sizes_.rope_dim;
  const int64_t rest_dim = head_dim_ - rope_dim;
  // Under tensor parallelism, the weights hold only some of the model's heads.
  const int64_t heads = key_value_out_->weight.size(0) / (rest_dim + sizes_.value_dim);
  const Tensors narrow = project(x, {query_in_, key_value_in_})
                             .split_with_sizes({query_in_->weight.size(0), sizes_.key_value_rank, rope_dim}, 2);
  // The norms and attention keep their inputs for backward. A view would keep all of its projection's output.
  const at::Tensor queries =
      query_out_ != nullptr ? project(query_norm_->forward(narrow[0].contiguous()), query_out_) : narrow[0];
  const Tensors query = queries.unflatten(2, {heads, head_dim_}).split_with_sizes({rest_dim, rope_dim}, 3);
  const Tensors key_value = project(key_value_norm_->forward(narrow[1].contiguous()), key_value_out_)
                                .unflatten(2, {heads, rest_dim + sizes_.value_dim})
                                .split_with_sizes({rest_dim, sizes_.value_dim}, 3);
  const at::Tensor query_heads = heads_of(query[1], query[0]);
  const at::Tensor key_heads = heads_of(narrow[2].unsqueeze(2), key_value[0]);
  return core_->forward(query_heads, key_heads, key_value[1].contiguous(), side.sample_keys, side.positions).flatten(2);
}

LayerCost LatentSelfAttention::cost(const DecoderConfig& config, int64_t block, const CostSettings& settings) {
  const LatentAttention& sizes = config.latent_attention.value();
  const double heads = rank_share(config.heads, settings);
  const double keys = heads * static_cast<double>(config.head_dim);
  const double values = heads * static_cast<double>(sizes.value_dim);
  const auto query_rank = static_cast<double>(sizes.query_rank);
  const auto rank = static_cast<double>(sizes.key_value_rank);
  const auto rope_dim = static_cast<double>(sizes.rope_dim);

  const double narrow = query_rank + rank + rope_dim;
  const double inputs = query_rank > 0 ? narrow : narrow + keys;
  LayerCost cost = latent_projection_cost(static_cast<double>(config.dim), inputs, config.family.qkv_bias ? narrow : 0);
  if (query_rank > 0) cost = cost + widening_cost(config, settings, query_rank, keys);
  return cost + widening_cost(config, settings, rank, keys - (heads * rope_dim) + values) +
         SelfAttention::core_cost(config, block, settings, {heads, keys, keys, values, values}) +
         output_cost(config, settings, values, config.family.attention_output_bias);
}

void check_latent_attention(const DecoderConfig& config) {
  const LatentAttention& sizes = config.latent_attention.value();
  const std::string_view name = config.family.name;
  if (sizes.query_rank < 0 || sizes.key_value_rank < 1 || sizes.value_dim < 1 || !(sizes.norm_eps > 0)) {
    throw UsageError(
        "{}'s latent attention needs a positive key_value_rank, value_dim and norm_eps, and a query_rank of at least "
        "0, "
        "but has {}, {}, {} and {}",
        name, sizes.key_value_rank, sizes.value_dim, sizes.norm_eps, sizes.query_rank);
  }
  if (sizes.rope_dim < 2 || sizes.rope_dim % 2 != 0 || sizes.rope_dim > config.head_dim) {
    throw UsageError(
        "{}'s rope_dim must be even, because RoPE rotates pairs, and from 2 to its head_dim of {}, but is {}", name,
        config.head_dim, sizes.rope_dim);
  }
  if (config.kv_heads != config.heads) {
    throw UsageError("{}'s latent attention has a key for each of its {} heads, but kv_heads is {}; leave it unset",
                     name, config.heads, config.kv_heads);
  }
  const char* const misfit = config.family.positions != Family::Positions::Rope ? "learned positions"
                             : config.family.qk_norm != Family::QkNorm::None    ? "a qk_norm"
                             : config.rotary_fraction != 1                      ? "a rotary_fraction"
                             : config.qkv_limit != 0                            ? "a qkv_limit"
                                                                                : nullptr;
  if (misfit != nullptr) throw UsageError("{}'s latent attention cannot have {}; remove one of them", name, misfit);
}

}  // namespace braid::detail::decoder
