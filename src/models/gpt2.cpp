#include <braid/models/decoding.h>
#include <braid/models/gpt2.h>
#include <braid/nn/dropout.h>

#include "models/modules.h"

#include <ATen/ATen.h>

#include <cmath>
#include <memory>

namespace braid {
namespace gpt2 {
namespace {

using detail::Linear;

constexpr Init kWeightInit{.std = 0.02};

std::shared_ptr<Linear> biased_linear(int64_t in, int64_t out, const Init& init = kWeightInit) {
  return std::make_shared<Linear>(in, out, init, /*biased=*/true);
}

/// Smaller with depth, so that the residual stream does not grow with it.
Init residual_init(const Gpt2Config& config) {
  return {.std = 0.02 / std::sqrt(2 * static_cast<double>(config.layers))};
}

struct LayerNorm : detail::Weighted {
  explicit LayerNorm(const Gpt2Config& config)
      : Weighted(Parameter({config.dim}, {.mean = 1}), /*biased=*/true), eps(config.norm_eps) {}

  at::Tensor forward(const at::Tensor& x) const { return at::layer_norm(x, weight.sizes(), weight, bias, eps); }

  double eps;
};

struct Positions : detail::Weighted {
  explicit Positions(const Gpt2Config& config)
      : Weighted(Parameter({config.positions, config.dim}, kWeightInit)),
        dropout(register_module("dropout", Dropout(config.embedding_dropout, "wpe"))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& keys) const {
    if (x.dim() != 3 || Decoding::position() + x.size(1) > weight.size(0)) {
      throw UsageError("GPT-2 takes a batch of sequences, [batch, seq], of at most {} tokens", weight.size(0));
    }
    return dropout->forward(x + weight.narrow(0, Decoding::position(), x.size(1)), keys);
  }

  Dropout dropout;
};

struct Attention : torch::nn::Module {
  Attention(const Gpt2Config& config, const std::string& name) : head_dim(config.dim / config.heads) {
    q_proj = register_module("q_proj", biased_linear(config.dim, config.dim));
    k_proj = register_module("k_proj", biased_linear(config.dim, config.dim));
    v_proj = register_module("v_proj", biased_linear(config.dim, config.dim));
    c_proj = register_module("c_proj", biased_linear(config.dim, config.dim, residual_init(config)));
    attn_dropout = register_module("attn_dropout", Dropout(config.attention_dropout, name + ".attn"));
    resid_dropout = register_module("resid_dropout", Dropout(config.residual_dropout, name + ".resid"));
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& keys) const {
    // The key's bias adds the same to all of a query's scores, which softmax ignores. Its gradient would be only noise.
    const auto bias = at::cat({q_proj->bias, at::zeros_like(k_proj->bias), v_proj->bias});
    const auto qkv = ops::packed_linear(x, {q_proj->weight, k_proj->weight, v_proj->weight}) + bias;
    // From the weights, which may hold only some of the model's heads.
    const int64_t heads = q_proj->weight.size(0) / head_dim;
    const auto mixed = attn_dropout->active() ? attend_with_dropout(qkv, heads, keys)
                                              : Decoding::attend(this, qkv, heads, heads, /*rope=*/nullptr);
    return resid_dropout->forward(c_proj->forward(mixed), keys);
  }

  at::Tensor attend_with_dropout(const at::Tensor& qkv, int64_t heads, const at::Tensor& keys) const {
    const int64_t length = qkv.size(1);
    const Tensors parts = qkv.view({qkv.size(0), length, 3, heads, head_dim}).permute({2, 0, 3, 1, 4}).unbind();
    const auto future = at::full({length, length}, -INFINITY, qkv.options()).triu(1);
    const auto scores = (parts[0] / std::sqrt(static_cast<double>(head_dim))).matmul(parts[1].mT()) + future;
    return attn_dropout->forward(scores.softmax(-1), keys).matmul(parts[2]).transpose(1, 2).flatten(2);
  }

  int64_t head_dim;
  std::shared_ptr<Linear> q_proj, k_proj, v_proj, c_proj;
  Dropout attn_dropout = nullptr;
  Dropout resid_dropout = nullptr;
};

struct Mlp : torch::nn::Module {
  Mlp(const Gpt2Config& config, const std::string& name)
      : c_fc(register_module("c_fc", biased_linear(config.dim, config.ffn_dim))),
        c_proj(register_module("c_proj", biased_linear(config.ffn_dim, config.dim, residual_init(config)))),
        dropout(register_module("dropout", Dropout(config.residual_dropout, name + ".mlp"))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& keys) const {
    return dropout->forward(c_proj->forward(at::gelu(c_fc->forward(x), "tanh")), keys);
  }

  std::shared_ptr<Linear> c_fc, c_proj;
  Dropout dropout;
};

struct Block : torch::nn::Module {
  Block(const Gpt2Config& config, const std::string& name, detail::BlockPart part) {
    if (part != detail::BlockPart::Mlp) {
      ln_1 = register_module("ln_1", std::make_shared<HookedImpl<LayerNorm>>(config));
      attn = register_module("attn", std::make_shared<Attention>(config, name));
    }
    if (part != detail::BlockPart::Attention) {
      ln_2 = register_module("ln_2", std::make_shared<HookedImpl<LayerNorm>>(config));
      mlp = register_module("mlp", std::make_shared<Mlp>(config, name));
    }
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& keys) const {
    const auto attended = attn ? x + attn->forward(ln_1->forward(x), keys) : x;
    return mlp ? attended + mlp->forward(ln_2->forward(attended), keys) : attended;
  }

  std::shared_ptr<HookedImpl<LayerNorm>> ln_1, ln_2;
  std::shared_ptr<Attention> attn;
  std::shared_ptr<Mlp> mlp;
};

}  // namespace
}  // namespace gpt2

Gpt2Config Gpt2Config::resolved() const {
  Gpt2Config config = *this;
  if (ffn_dim == 0) config.ffn_dim = 4 * dim;
  for (const auto& [name, value] : {std::pair("vocab_size", vocab_size),
                                    {"positions", positions},
                                    {"dim", dim},
                                    {"layers", layers},
                                    {"heads", heads},
                                    {"ffn_dim", config.ffn_dim}}) {
    detail::expect_positive("GPT-2", name, value);
  }
  detail::expect_positive("GPT-2", "norm_eps", norm_eps);
  if (dim % heads != 0) throw UsageError("GPT-2's dim ({}) must be a multiple of its heads ({})", dim, heads);
  for (const double dropout : {embedding_dropout, attention_dropout, residual_dropout}) {
    if (!(dropout >= 0 && dropout < 1))
      throw UsageError("GPT-2's dropout must be at least 0 and below 1, but is {}", dropout);
  }
  return config;
}

Layers gpt2_layers(const Gpt2Config& config) {
  const Gpt2Config shape = config.resolved();
  const auto weights = std::make_shared<detail::VocabularyWeights>(
      shape.vocab_size, shape.dim, shape.tied_head ? std::optional<std::string>("wte.weight") : std::nullopt);

  Layers layers;
  const auto add = [&](std::string name, int64_t flops, const auto& build) -> Layer& {
    return layers.emplace_back(Layer::deferred(std::move(name), build)).set_cost(static_cast<double>(flops));
  };
  add("wte", shape.dim, [=] { return std::make_shared<detail::Embedding>(weights->get(gpt2::kWeightInit)); });
  add("wpe", shape.dim, [=] { return std::make_shared<gpt2::Positions>(shape); }).read(kSampleKeys);
  for (int64_t i = 0; i < shape.layers; ++i) {
    const std::string name = fmt::format("h.{}", i);
    Layer block =
        detail::block_layer(name, 6 * shape.dim * ((4 * shape.dim) + shape.seq_len), 6 * 2 * shape.dim * shape.ffn_dim,
                            [=](detail::BlockPart part) { return std::make_shared<gpt2::Block>(shape, name, part); });
    for (Layer part : block.parts()) part.read(kSampleKeys);
    layers.push_back(block.read(kSampleKeys));
  }
  add("ln_f", 12 * shape.dim, [=] { return std::make_shared<gpt2::LayerNorm>(shape); });
  add("lm_head", 6 * shape.dim * shape.vocab_size,
      [=] { return std::make_shared<detail::Projection>(weights->get(gpt2::kWeightInit)); });
  return layers;
}

Plan gpt2_plan(const Gpt2Config& config, bool sequence_parallel) {
  const Partition heads = query_heads(config.heads, config.heads);
  const Distribution stream = sequence_parallel ? sharded(1) : kReplicated;
  Plan plan = {{"wte", VocabularyParallel()},
               {"wpe", RedistributeOutput{kReplicated, stream}},
               {"h.*.attn.q_proj", Colwise{heads}},
               {"h.*.attn.k_proj", Colwise{heads}},
               {"h.*.attn.v_proj", Colwise{heads}},
               {"h.*.attn.attn_dropout", ShardedDropout{.dim = 1}},
               {"h.*.attn.c_proj", Rowwise{heads, stream}},
               {"h.*.mlp.c_fc", Colwise()},
               {"h.*.mlp.c_proj", Rowwise{.output = stream}},
               {"lm_head", LossParallel()}};
  if (sequence_parallel) {
    for (const char* norm : {"h.*.ln_1", "h.*.ln_2", "ln_f"}) plan.emplace_back(norm, SequenceParallel());
    for (const char* dropout : {"h.*.attn.resid_dropout", "h.*.mlp.dropout"})
      plan.emplace_back(dropout, ShardedDropout());
  }
  return plan;
}

}  // namespace braid
