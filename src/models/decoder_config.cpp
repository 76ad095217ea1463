#include <braid/error.h>
#include <braid/models/decoder.h>

#include "models/latent_attention.h"
#include "models/routed_mlp.h"

#include <algorithm>
#include <cmath>

namespace braid {
namespace {

template <typename T>
void expect_positive(const DecoderConfig& config, std::string_view setting, T value) {
  if (value > 0 && std::isfinite(static_cast<double>(value))) return;
  throw UsageError("{}'s {} must be positive, but is {}", config.family.name, setting, value);
}

void check_pair_factors(const DecoderConfig& config, std::string_view setting, const std::vector<double>& factors) {
  if (std::ssize(factors) != config.rotary_dim() / 2) {
    throw UsageError("{}'s {} must have a number for each of the {} pairs that RoPE rotates, but has {}",
                     config.family.name, setting, config.rotary_dim() / 2, factors.size());
  }
  for (const double factor : factors) expect_positive(config, setting, factor);
}

void check_rope(const DecoderConfig& config, const Rope& rope) {
  expect_positive(config, "rope_theta", rope.theta);
  if (!rope.scaling) return;
  const RopeScaling& scaling = *rope.scaling;
  expect_positive(config, "RoPE scaling factor", scaling.factor);
  expect_positive(config, "original_seq_len", scaling.original_seq_len);
  expect_positive(config, "high_freq_factor - low_freq_factor", scaling.high_freq_factor - scaling.low_freq_factor);
  expect_positive(config, "beta_fast", scaling.beta_fast);
  expect_positive(config, "beta_slow", scaling.beta_slow);
  expect_positive(config, "attention_factor", scaling.magnitude());
  if (scaling.type == RopeScaling::Type::Yarn) expect_positive(config, "rope_theta - 1", rope.theta - 1);
  if (scaling.type != RopeScaling::Type::LongRope) return;
  check_pair_factors(config, "short_factor", scaling.short_factor);
  check_pair_factors(config, "long_factor", scaling.long_factor);
}

void check_rotary_positions(const DecoderConfig& config) {
  const std::string_view name = config.family.name;
  if (!(config.rotary_fraction > 0 && config.rotary_fraction <= 1))
    throw UsageError("{}'s rotary_fraction must be above 0 and at most 1, but is {}", name, config.rotary_fraction);
  if (config.rotary_dim() == 0 || config.rotary_dim() % 2 != 0) {
    throw UsageError("{}'s {} must be even and positive, because RoPE rotates pairs, but is {}", name,
                     config.rotary_fraction == 1 ? "head_dim" : "rotated part of a head", config.rotary_dim());
  }
  check_rope(config, config.rope());
  if (config.sliding_rope) check_rope(config, *config.sliding_rope);
  if (config.embedding_dropout > 0) {
    throw UsageError("{} has no learned positions for embedding_dropout to follow; set it to 0", name);
  }
}

void check_learned_positions(const DecoderConfig& config) {
  expect_positive(config, "max_positions", config.max_positions);
  if (config.rope_scaling || config.sliding_rope || config.rotary_fraction != 1) {
    throw UsageError("{} has no RoPE; remove rope_scaling, sliding_rope and rotary_fraction", config.family.name);
  }
}

void check_factors(const DecoderConfig& config) {
  expect_positive(config, "attention_scale", config.attention_scale.value_or(1));
  expect_positive(config, "embedding_multiplier", config.embedding_multiplier);
  expect_positive(config, "residual_multiplier", config.residual_multiplier);
  expect_positive(config, "logit_divisor", config.logit_divisor);
  if (config.sliding_window != 0) expect_positive(config, "sliding_window", config.sliding_window);
  if (config.attention_soft_cap != 0) expect_positive(config, "attention_soft_cap", config.attention_soft_cap);
  if (config.qkv_limit != 0) expect_positive(config, "qkv_limit", config.qkv_limit);
  if (config.logit_soft_cap != 0) expect_positive(config, "logit_soft_cap", config.logit_soft_cap);
  if (config.z_loss != 0) expect_positive(config, "z_loss", config.z_loss);
}

/// Returns which blocks have a feature: those `listed`, or else all but every `interval`-th if the model `has` it.
std::vector<bool> blocks_with(const DecoderConfig& config, std::string_view setting, std::vector<bool> listed, bool has,
                              int64_t interval) {
  if (listed.empty()) {
    for (int64_t count = 1; count <= config.layers; ++count)
      listed.push_back(has && (interval == 0 || count % interval != 0));
  }
  if (std::ssize(listed) != config.layers) {
    throw UsageError("{}'s {} must have an entry for each of its {} layers, but has {}", config.family.name, setting,
                     config.layers, listed.size());
  }
  if (!has && std::ranges::count(listed, true) > 0)
    throw UsageError("{}'s {} names blocks for a feature that the model lacks; clear it", config.family.name, setting);
  return listed;
}

}  // namespace

DecoderConfig DecoderConfig::resolved() const {
  expect_positive(*this, "vocab_size", vocab_size);
  expect_positive(*this, "dim", dim);
  expect_positive(*this, "layers", layers);
  expect_positive(*this, "heads", heads);
  const bool has_dense_block = !experts || std::ranges::count(experts->routed_blocks, false) > 0;
  if (has_dense_block) expect_positive(*this, "ffn_dim", ffn_dim);
  expect_positive(*this, "norm_eps", norm_eps);
  if (head_dim == 0 && dim % heads != 0) {
    throw UsageError("{}'s dim ({}) must be a multiple of its heads ({}){}", family.name, dim, heads,
                     family.positions == Family::Positions::Rope ? ", unless head_dim is given" : "");
  }
  DecoderConfig config = *this;
  if (kv_heads == 0) config.kv_heads = heads;
  if (head_dim == 0) config.head_dim = dim / heads;
  expect_positive(config, "kv_heads", config.kv_heads);
  expect_positive(config, "head_dim", config.head_dim);
  if (heads % config.kv_heads != 0) {
    throw UsageError("{}'s heads ({}) must be a multiple of its kv_heads ({})", family.name, heads, config.kv_heads);
  }
  if (padding_token && (*padding_token < 0 || *padding_token >= vocab_size)) {
    throw UsageError("{}'s padding_token must be from 0 to {}, but is {}", family.name, vocab_size - 1, *padding_token);
  }
  for (const double dropout : {embedding_dropout, attention_dropout, residual_dropout}) {
    if (!(dropout >= 0 && dropout < 1)) {
      throw UsageError("{}'s dropout must be at least 0 and below 1, but is {}", family.name, dropout);
    }
  }
  if (latent_attention) detail::decoder::check_latent_attention(config);
  const bool has_rope = family.positions == Family::Positions::Rope;
  has_rope ? check_rotary_positions(config) : check_learned_positions(config);
  check_factors(config);
  if (family.qk_norm == Family::QkNorm::AllHeads && family.norm == Family::Norm::LayerNorm)
    throw UsageError("{}'s norm over all heads must be an RMSNorm, but the family has LayerNorm", family.name);
  config.sliding_blocks =
      blocks_with(config, "sliding_blocks", sliding_blocks, sliding_window > 0, family.full_attention_interval);
  config.rope_blocks = blocks_with(config, "rope_blocks", rope_blocks, has_rope, family.no_rope_interval);
  if (!experts) return config;
  config.experts->routed_blocks = blocks_with(config, "routed_blocks", experts->routed_blocks, true, 0);
  detail::decoder::check_experts(config);
  if (std::ranges::count(config.experts->routed_blocks, true) == 0) config.experts.reset();
  return config;
}

}  // namespace braid
