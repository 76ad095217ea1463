#include <braid/models/llama.h>
#include <braid/nn/backward.h>
#include <braid/nn/sequence.h>
#include <braid/ops/ops.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"

namespace braid::test {
namespace {

const LlamaConfig kOdd{.vocab_size = 67, .dim = 54, .layers = 2, .heads = 9, .kv_heads = 3, .ffn_dim = 75};

Layers initialized(const LlamaConfig& config) {
  const Layers layers = llama_layers(config);
  initialize(parameters(layers), 1);
  return layers;
}

at::Tensor some_tokens(int64_t batch, int64_t length, uint64_t seed) {
  return (random({batch, length}, seed).abs() * 1e4).to(at::kLong) % kOdd.vocab_size;
}

/// Accumulates the gradients of two batches of different shapes.
void accumulate(const Layers& layers) {
  for (const at::Tensor& tokens : {some_tokens(3, 21, 1), some_tokens(1, 83, 2)}) {
    ops::cross_entropy(forward(layers, {tokens})[0], tokens.roll(1)).backward();
  }
}

Parameters plain_gradients(const LlamaConfig& config) {
  const ops::PlainScope plain;
  const Layers layers = initialized(config);
  accumulate(layers);
  return parameters(layers);
}

TEST(Llama, FusedGradientsEqualPlainOnes) {
  LlamaConfig tied = kOdd;
  tied.tied_head = true;
  tied.head_dim = 16;
  tied.rope_scaling = RopeScaling{.original_seq_len = 32};
  for (const LlamaConfig& config : {kOdd, tied}) {
    const Layers layers = initialized(config);
    accumulate(layers);
    expect_gradients(parameters(layers), plain_gradients(config));
  }
}

TEST(Llama, TrainsInBfloat16) {
  const Layers layers = initialized(kOdd);
  for (const Layer& layer : layers) layer.module().to(at::kBFloat16);
  accumulate(layers);
  expect_gradients(parameters(layers), plain_gradients(kOdd), 3e-2);
}

TEST(Llama, SplitBackwardEqualsTheWholeOne) {
  const Layers whole = initialized(kOdd);
  const Layers split = initialized(kOdd);
  for (const uint64_t seed : {1, 2}) {
    const at::Tensor input = random({2, 40, kOdd.dim}, seed).requires_grad_();
    const Tensors grad{random({2, 40, kOdd.vocab_size}, 3)};
    const auto after_embedding = [&](const Layers& layers) {
      return forward(Layers(layers.begin() + 1, layers.end()), {input});
    };
    const Tensors expected = stage_backward(after_embedding(whole), grad, {input});
    auto [actual, rest] = backward_inputs(after_embedding(split), grad, {input});
    EXPECT_TRUE(at::equal(actual[0], expected[0]));
    backward_weights(std::move(rest));
  }
  expect_gradients(parameters(split), parameters(whole), 0);
}

TEST(Llama, LogitsDependOnlyOnEarlierTokens) {
  const Layers layers = initialized(kOdd);
  const at::Tensor tokens = some_tokens(2, 90, 1);
  EXPECT_TRUE(close(forward(layers, {tokens.narrow(1, 0, 37)})[0], forward(layers, {tokens})[0].narrow(1, 0, 37)));
}

TEST(Llama, AsOneModuleHasHuggingFacesNamesAndTheLayersValues) {
  LlamaConfig config = kOdd;
  config.layers = 1;
  const Sequence model(llama_layers(config));
  EXPECT_THAT(model.named_parameters().keys(),
              ::testing::UnorderedElementsAre("embed_tokens.weight", "layers.0.input_layernorm.weight",
                                              "layers.0.self_attn.q_proj.weight", "layers.0.self_attn.k_proj.weight",
                                              "layers.0.self_attn.v_proj.weight", "layers.0.self_attn.o_proj.weight",
                                              "layers.0.post_attention_layernorm.weight",
                                              "layers.0.mlp.gate_proj.weight", "layers.0.mlp.up_proj.weight",
                                              "layers.0.mlp.down_proj.weight", "norm.weight", "lm_head.weight"));
  initialize(parameters(model), 1);
  const at::Tensor tokens = some_tokens(2, 9, 1);
  EXPECT_TRUE(at::equal(model.forward({tokens})[0], forward(initialized(config), {tokens})[0]));
}

TEST(Llama, RefusesDimensionsThatMakeNoModel) {
  const auto with = [](int64_t LlamaConfig::* field, int64_t value) {
    LlamaConfig config = kOdd;
    config.*field = value;
    return [config] { llama_layers(config); };
  };
  EXPECT_THAT(with(&LlamaConfig::layers, 0), throws("layers must be positive"));
  EXPECT_THAT(with(&LlamaConfig::dim, 55), throws("dim (55)", "heads (9)"));
  EXPECT_THAT(with(&LlamaConfig::kv_heads, 2), throws("heads (9)", "kv_heads (2)"));
  EXPECT_THAT(with(&LlamaConfig::head_dim, 7), throws("must be even"));
}

}  // namespace
}  // namespace braid::test
