#include <braid/error.h>
#include <braid/models/decoder.h>

namespace braid {
namespace {

template <typename T>
void expect_positive(const DecoderConfig& config, std::string_view setting, T value) {
  if (!(value > 0)) throw UsageError("{}'s {} must be positive, but is {}", config.family.name, setting, value);
}

void check_rope(const DecoderConfig& config) {
  const std::string_view name = config.family.name;
  expect_positive(config, "rope_theta", config.rope_theta);
  if (config.head_dim % 2 != 0) {
    throw UsageError("{}'s head_dim must be even, because RoPE rotates pairs, but is {}", name, config.head_dim);
  }
  if (const auto& scaling = config.rope_scaling) {
    expect_positive(config, "RoPE scaling factor", scaling->factor);
    expect_positive(config, "high_freq_factor - low_freq_factor", scaling->high_freq_factor - scaling->low_freq_factor);
  }
  if (config.embedding_dropout > 0) {
    throw UsageError("{} has no learned positions for embedding_dropout to follow; set it to 0", name);
  }
}

void check_learned_positions(const DecoderConfig& config) {
  expect_positive(config, "max_positions", config.max_positions);
  if (config.rope_scaling) throw UsageError("{} has no RoPE to scale; remove rope_scaling", config.family.name);
}

}  // namespace

DecoderConfig DecoderConfig::resolved() const {
  expect_positive(*this, "vocab_size", vocab_size);
  expect_positive(*this, "dim", dim);
  expect_positive(*this, "layers", layers);
  expect_positive(*this, "heads", heads);
  expect_positive(*this, "ffn_dim", ffn_dim);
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
  family.positions == Family::Positions::Rope ? check_rope(config) : check_learned_positions(config);
  return config;
}

}  // namespace braid
