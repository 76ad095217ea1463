#include <braid/error.h>
#include <braid/models/decoding.h>
#include <braid/models/llama.h>
#include <braid/ops/rope_table.h>

#include "models/modules.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <numbers>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace braid {
namespace {

using detail::BlockPart;
using detail::Linear;

constexpr Init kProjectionInit{.std = 0.02};

/// Smaller with depth, so that the residual stream does not grow with it.
Init residual_init(int64_t layer) { return {.std = 0.02 / std::sqrt(2 * static_cast<double>(layer + 1))}; }

struct RmsNorm : detail::Weighted {
  explicit RmsNorm(const LlamaConfig& config) : Weighted(Parameter({config.dim}, {.mean = 1})), eps(config.norm_eps) {}

  at::Tensor forward(const at::Tensor& x) const { return ops::rms_norm(x, weight, eps); }

  double eps;
};

struct SelfAttention : torch::nn::Module {
  SelfAttention(const LlamaConfig& config, int64_t layer, std::shared_ptr<ops::RopeTable> table)
      : head_dim(config.head_dim), rope(std::move(table)) {
    const int64_t width = config.heads * head_dim;
    const int64_t kv_width = config.kv_heads * head_dim;
    q_proj = register_module("q_proj", std::make_shared<Linear>(config.dim, width, kProjectionInit));
    k_proj = register_module("k_proj", std::make_shared<Linear>(config.dim, kv_width, kProjectionInit));
    v_proj = register_module("v_proj", std::make_shared<Linear>(config.dim, kv_width, kProjectionInit));
    o_proj = register_module("o_proj", std::make_shared<Linear>(width, config.dim, residual_init(layer)));
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual) const {
    if (x.dim() != 3)
      throw UsageError("Llama takes a batch of sequences, [batch, seq], but got {} dimensions", x.dim() - 1);
    // From the weights, which may hold only some of the model's heads.
    const int64_t heads = q_proj->weight.size(0) / head_dim;
    const int64_t kv_heads = k_proj->weight.size(0) / head_dim;
    const auto qkv = ops::packed_linear(x, {q_proj->weight, k_proj->weight, v_proj->weight});
    return o_proj->add_to(residual, Decoding::attend(this, qkv, heads, kv_heads, rope.get()));
  }

  int64_t head_dim;
  std::shared_ptr<ops::RopeTable> rope;
  std::shared_ptr<Linear> q_proj, k_proj, v_proj, o_proj;
};

struct FeedForward : torch::nn::Module {
  FeedForward(const LlamaConfig& config, int64_t layer) {
    const Init scaled = residual_init(layer);
    gate_proj = register_module("gate_proj", std::make_shared<Linear>(config.dim, config.ffn_dim, kProjectionInit));
    up_proj = register_module("up_proj", std::make_shared<Linear>(config.dim, config.ffn_dim, scaled));
    down_proj = register_module("down_proj", std::make_shared<Linear>(config.ffn_dim, config.dim, scaled));
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual) const {
    return down_proj->add_to(residual, ops::swiglu(ops::packed_linear(x, {gate_proj->weight, up_proj->weight})));
  }

  std::shared_ptr<Linear> gate_proj, up_proj, down_proj;
};

struct Block : torch::nn::Module {
  Block(const LlamaConfig& config, int64_t layer, const std::shared_ptr<ops::RopeTable>& rope, BlockPart part) {
    if (part != BlockPart::Mlp) {
      attention_norm = register_module("input_layernorm", std::make_shared<HookedImpl<RmsNorm>>(config));
      attention = register_module("self_attn", std::make_shared<SelfAttention>(config, layer, rope));
    }
    if (part != BlockPart::Attention) {
      mlp_norm = register_module("post_attention_layernorm", std::make_shared<HookedImpl<RmsNorm>>(config));
      mlp = register_module("mlp", std::make_shared<FeedForward>(config, layer));
    }
  }

  at::Tensor forward(const at::Tensor& x) const {
    const auto attended = attention ? attention->forward(attention_norm->forward(x), x) : x;
    return mlp ? mlp->forward(mlp_norm->forward(attended), attended) : attended;
  }

  std::shared_ptr<HookedImpl<RmsNorm>> attention_norm, mlp_norm;
  std::shared_ptr<SelfAttention> attention;
  std::shared_ptr<FeedForward> mlp;
};

std::vector<float> scaled_frequencies(const LlamaConfig& config) {
  auto frequencies = ops::rope_frequencies(config.head_dim, config.rope_theta);
  if (!config.rope_scaling) return frequencies;
  const RopeScaling& scaling = *config.rope_scaling;
  for (float& frequency : frequencies) {
    const double turns = static_cast<double>(scaling.original_seq_len) * frequency / (2 * std::numbers::pi);
    const double kept =
        std::clamp((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / scaling.factor));
  }
  return frequencies;
}

/// Six for each weight, and as many for each element of the keys and values that a token sees: half of them.
int64_t attention_flops(const LlamaConfig& config) {
  return 6 * config.head_dim * ((2 * (config.heads + config.kv_heads) * config.dim) + (config.heads * config.seq_len));
}

}  // namespace

LlamaConfig LlamaConfig::resolved() const {
  detail::expect_positive("Llama", "vocab_size", vocab_size);
  detail::expect_positive("Llama", "dim", dim);
  detail::expect_positive("Llama", "layers", layers);
  detail::expect_positive("Llama", "heads", heads);
  detail::expect_positive("Llama", "ffn_dim", ffn_dim);
  detail::expect_positive("Llama", "rope_theta", rope_theta);
  detail::expect_positive("Llama", "norm_eps", norm_eps);
  if (head_dim == 0 && dim % heads != 0) {
    throw UsageError("Llama's dim ({}) must be a multiple of its heads ({}), unless head_dim is given", dim, heads);
  }
  LlamaConfig config = *this;
  if (kv_heads == 0) config.kv_heads = heads;
  if (head_dim == 0) config.head_dim = dim / heads;
  detail::expect_positive("Llama", "kv_heads", config.kv_heads);
  detail::expect_positive("Llama", "head_dim", config.head_dim);
  if (heads % config.kv_heads != 0) {
    throw UsageError("Llama's heads ({}) must be a multiple of its kv_heads ({})", heads, config.kv_heads);
  }
  if (config.head_dim % 2 != 0) {
    throw UsageError("Llama's head_dim must be even, because RoPE rotates pairs, but is {}", config.head_dim);
  }
  if (padding_token && (*padding_token < 0 || *padding_token >= vocab_size))
    throw UsageError("Llama's padding_token must be from 0 to {}, but is {}", vocab_size - 1, *padding_token);
  if (rope_scaling) {
    detail::expect_positive("Llama", "RoPE scaling factor", rope_scaling->factor);
    detail::expect_positive("Llama", "high_freq_factor - low_freq_factor",
                            rope_scaling->high_freq_factor - rope_scaling->low_freq_factor);
  }
  return config;
}

Layers llama_layers(const LlamaConfig& config) {
  const LlamaConfig shape = config.resolved();
  const auto rope = std::make_shared<ops::RopeTable>(scaled_frequencies(shape));
  const auto weights = std::make_shared<detail::VocabularyWeights>(
      shape.vocab_size, shape.dim, shape.tied_head ? std::optional<std::string>("embed_tokens.weight") : std::nullopt);
  const auto dim = static_cast<double>(shape.dim);
  const Init head_init{.std = 1 / std::sqrt(dim), .cut = 3};
  const Init embedding_init = shape.tied_head ? head_init : Init{.std = 1};

  Layers layers;
  const auto add = [&](std::string name, double flops, const auto& build) {
    layers.push_back(Layer::deferred(std::move(name), build).set_cost(flops));
  };
  add("embed_tokens", dim,
      [=] { return std::make_shared<detail::Embedding>(weights->get(embedding_init), shape.padding_token); });
  for (int64_t i = 0; i < shape.layers; ++i) {
    layers.push_back(
        detail::block_layer(fmt::format("layers.{}", i), attention_flops(shape), 6 * 3 * shape.dim * shape.ffn_dim,
                            [=](BlockPart part) { return std::make_shared<Block>(shape, i, rope, part); }));
  }
  add("norm", 12 * dim, [=] { return std::make_shared<RmsNorm>(shape); });
  add("lm_head", 6 * dim * static_cast<double>(shape.vocab_size),
      [=] { return std::make_shared<detail::Projection>(weights->get(head_init)); });
  return layers;
}

Plan llama_plan(const LlamaConfig& config, bool sequence_parallel) {
  const LlamaConfig shape = config.resolved();
  const Partition queries = query_heads(shape.heads, shape.kv_heads);
  const Partition keys = key_value_heads(shape.heads, shape.kv_heads);
  const Distribution stream = sequence_parallel ? sharded(1) : kReplicated;
  Plan plan = {{"embed_tokens", VocabularyParallel{stream}},
               {"layers.*.self_attn.q_proj", Colwise{queries}},
               {"layers.*.self_attn.k_proj", Colwise{keys}},
               {"layers.*.self_attn.v_proj", Colwise{keys}},
               {"layers.*.self_attn.o_proj", Rowwise{queries, stream}},
               {"layers.*.mlp.gate_proj", Colwise()},
               {"layers.*.mlp.up_proj", Colwise()},
               {"layers.*.mlp.down_proj", Rowwise{.output = stream}},
               {"lm_head", LossParallel()}};
  for (const char* norm : {"layers.*.input_layernorm", "layers.*.post_attention_layernorm", "norm"}) {
    if (sequence_parallel) plan.emplace_back(norm, SequenceParallel());
  }
  return plan;
}

}  // namespace braid
