#include "models/block.h"

#include <braid/error.h>
#include <braid/nn/recompute.h>

#include "autograd/tape.h"
#include "models/cost_terms.h"
#include "models/initialization.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail::decoder {

/// What attention and the MLP share: each ends in a projection that is added to the residual stream, after dropout.
class ResidualBranch : public torch::nn::Module {
 protected:
  Linear* add_linear(std::string_view name, int64_t in, int64_t out, const Init& init, bool has_bias) {
    return register_module(std::string(name), std::make_shared<Linear>(in, out, init, has_bias)).get();
  }

  void set_output(Linear* projection, double dropout, std::string_view dropout_stream) {
    output_ = projection;
    dropout_ = register_module("dropout", Dropout(dropout, dropout_stream));
  }

  at::Tensor add_output(const at::Tensor& residual, const at::Tensor& hidden, const at::Tensor& sample_keys) const {
    if (!dropout_->active()) return project(hidden, output_, residual);
    return residual + dropout_->forward(project(hidden, output_), sample_keys);
  }

  /// The cost of the output projection from `width` features on this rank, without that of keeping its input.
  static LayerCost output_cost(const DecoderConfig& config, const CostSettings& settings, double width, bool has_bias) {
    const auto dim = static_cast<double>(config.dim);
    // Dropout keeps its input, and a mask of one byte for each element.
    const double per_element = 1 + (1 / static_cast<double>(settings.element_bytes));
    const double dropout = config.residual_dropout > 0 ? per_element * stream_share(config, settings) : 0;
    return {.parameters = (width * dim) + (has_bias ? dim : 0),
            .product_flops = 2 * width * dim,
            .kept = {dropout, dim, 0},
            .written = dim,
            .all_reduced = dim};
  }

  /// The cost of the projections from the residual stream to `width` features on this rank, without their memory.
  static LayerCost input_cost(const DecoderConfig& config, double width, bool has_bias) {
    const auto dim = static_cast<double>(config.dim);
    return {.parameters = (width * dim) + (has_bias ? width : 0), .product_flops = 2 * width * dim};
  }

 private:
  Linear* output_ = nullptr;
  Dropout dropout_ = nullptr;
};

class SelfAttention : public ResidualBranch {
 public:
  SelfAttention(const DecoderConfig& config, int64_t block, const std::shared_ptr<ops::RopeTable>& rope)
      : family_name_(config.family.name), head_dim_(config.head_dim) {
    const Family& family = config.family;
    const std::string name = block_name(config, block);
    const int64_t width = config.heads * head_dim_;
    const int64_t kv_width = config.kv_heads * head_dim_;
    query_ = add_linear("q_proj", config.dim, width, kUsualInit, family.qkv_bias);
    key_ = add_linear("k_proj", config.dim, kv_width, kUsualInit, family.qkv_bias);
    value_ = add_linear("v_proj", config.dim, kv_width, kUsualInit, family.qkv_bias);
    // Without RoPE, the key's bias adds the same number to all of a query's scores, which softmax ignores.
    key_->bias_has_no_effect = rope == nullptr;
    core_ = register_module("core_attention",
                            std::make_shared<CoreAttention>(rope, config.attention_dropout, name + ".attn"));
    set_output(add_linear(family.names.attention_output, width, config.dim, residual_init(config, block),
                          family.attention_output_bias),
               config.residual_dropout, name + ".resid");
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& sample_keys) const {
    if (x.dim() != 3) {
      throw UsageError("{} takes a batch of sequences, [batch, seq], but got {} dimensions", family_name_, x.dim() - 1);
    }
    // Under tensor parallelism, the weights hold only some of the model's heads.
    const int64_t heads = query_->weight.size(0) / head_dim_;
    const int64_t kv_heads = key_->weight.size(0) / head_dim_;
    const at::Tensor qkv = project(x, {query_, key_, value_});
    return add_output(residual, core_->forward_packed(qkv, heads, kv_heads, head_dim_, sample_keys), sample_keys);
  }

  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings) {
    const auto length = static_cast<double>(settings.seq_len);
    const double heads = most_heads(query_heads(config.heads, config.kv_heads), config.heads, settings);
    const double kv_heads = most_heads(key_value_heads(config.heads, config.kv_heads), config.kv_heads, settings);
    const double queries = heads * static_cast<double>(config.head_dim);
    const double qkv = queries + (2 * kv_heads * static_cast<double>(config.head_dim));
    const double rotated = settings.on_gpu ? qkv : 0;
    // Dropout's mask has a byte for each attention weight. A GPU also keeps the weights, before and after dropout.
    const double per_weight = (1 / static_cast<double>(settings.element_bytes)) + (settings.on_gpu ? 2 : 0);
    const double weights = config.attention_dropout > 0 ? per_weight * heads * length : 0;
    // Attention keeps its output, and two float32 statistics of each head's softmax.
    const double results = queries + (2 * heads * 4 / static_cast<double>(settings.element_bytes));
    // Two products, each over the keys that a token sees, which are half of the sequence on average.
    const LayerCost core{.attention_flops = 2 * queries * length,
                         .kept = {qkv + rotated + results + weights, qkv + results, 0},
                         .temporary = qkv + queries + static_cast<double>(config.dim) + weights,
                         .written = qkv + rotated + queries + weights};
    return input_cost(config, qkv, config.family.qkv_bias) + core +
           output_cost(config, settings, queries, config.family.attention_output_bias);
  }

 private:
  /// Returns the most of `heads` that `partition` gives to a rank.
  static double most_heads(const Partition& partition, int64_t heads, const CostSettings& settings) {
    const auto ranks = static_cast<int>(settings.tp);
    int64_t most = 0;
    for (int rank = 0; rank < ranks; ++rank) most = std::max(most, partition(heads, rank, ranks).length);
    return static_cast<double>(most);
  }

  std::string family_name_;
  int64_t head_dim_;
  Linear* query_;
  Linear* key_;
  Linear* value_;
  std::shared_ptr<CoreAttention> core_;
};

class Mlp : public ResidualBranch {
 public:
  Mlp(const DecoderConfig& config, int64_t block) {
    const Family& family = config.family;
    if (is_gated(config)) gate_ = add_linear("gate_proj", config.dim, config.ffn_dim, kUsualInit, family.mlp_bias);
    up_ = add_linear(family.names.mlp_up, config.dim, config.ffn_dim, mlp_up_init(config, block), family.mlp_bias);
    set_output(
        add_linear(family.names.mlp_down, config.ffn_dim, config.dim, residual_init(config, block), family.mlp_bias),
        config.residual_dropout, block_name(config, block) + ".mlp");
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& sample_keys) const {
    const at::Tensor hidden =
        gate_ != nullptr ? ops::swiglu(project(x, {gate_, up_})) : ops::gelu_tanh(project(x, up_));
    return add_output(residual, hidden, sample_keys);
  }

  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings) {
    const double hidden = rank_share(config.ffn_dim, settings);
    const double widened = is_gated(config) ? 2 * hidden : hidden;
    // On the CPU the down projection computes SwiGLU's output again. Otherwise it keeps its input.
    const double activated = is_gated(config) && !settings.on_gpu ? 0 : hidden;
    const LayerCost up = input_cost(config, widened, config.family.mlp_bias);
    const bool tapes_up = settings.on_gpu || ops::detail::is_worth_taping(config.dim, static_cast<int64_t>(widened));
    const LayerCost activation{.kept = {widened + activated, tapes_up ? widened : 0, 0},
                               .temporary = widened + (2 * hidden),
                               .written = widened + hidden,
                               .recomputed_flops = tapes_up ? 0 : up.product_flops};
    return up + activation + output_cost(config, settings, hidden, config.family.mlp_bias);
  }

 private:
  static bool is_gated(const DecoderConfig& config) { return config.family.activation == Family::Activation::SwiGlu; }

  Linear* gate_ = nullptr;
  Linear* up_;
};

std::string block_name(const DecoderConfig& config, int64_t index, BlockPart part) {
  return fmt::format("{}.{}{}", config.family.names.blocks, index, part == BlockPart::Mlp ? ".mlp" : "");
}

Block::Block(const DecoderConfig& config, int64_t index, BlockPart part, const std::shared_ptr<ops::RopeTable>& rope) {
  const Family::Names& names = config.family.names;
  if (part != BlockPart::Mlp) {
    attention_norm_ = register_module(std::string(names.attention_norm), std::make_shared<Norm>(config));
    attention_ = register_module(std::string(names.attention), std::make_shared<SelfAttention>(config, index, rope));
  }
  if (part != BlockPart::Attention) {
    mlp_norm_ = register_module(std::string(names.mlp_norm), std::make_shared<Norm>(config));
    mlp_ = register_module("mlp", std::make_shared<Mlp>(config, index));
  }
}

at::Tensor Block::forward(const at::Tensor& x, const at::Tensor& sample_keys) const {
  const at::Tensor attended = attention_ ? attention_->forward(attention_norm_->forward(x), x, sample_keys) : x;
  return mlp_ ? mlp_->forward(mlp_norm_->forward(attended), attended, sample_keys) : attended;
}

LayerCost Block::cost(BlockPart part, const DecoderConfig& config, const CostSettings& settings) {
  LayerCost cost;
  if (part != BlockPart::Mlp) {
    cost = Norm::cost(config, settings) + SelfAttention::cost(config, settings);
    // Recomputation starts from the block's input.
    for (const Recompute mode : {Recompute::Selective, Recompute::Full})
      cost.kept[static_cast<size_t>(mode)] += stream_share(config, settings);
  }
  if (part != BlockPart::Attention) cost = cost + Norm::cost(config, settings) + Mlp::cost(config, settings);
  return cost;
}

}  // namespace braid::detail::decoder
