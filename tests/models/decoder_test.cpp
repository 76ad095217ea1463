#include <braid/models/decoding.h>
#include <braid/models/llama.h>
#include <braid/nn/backward.h>
#include <braid/nn/sequence.h>

#include "tests/models/fixture.h"

namespace braid::test {
namespace {

Layers initialized(const DecoderConfig& config) {
  const Layers layers = decoder_layers(config);
  initialize(parameters(layers), 1);
  return layers;
}

/// Accumulates the gradients of two batches of different shapes.
Parameters accumulate(const Layers& layers) {
  for (const at::Tensor& tokens : {some_tokens(3, 21, 1), some_tokens(1, 83, 2)}) train_on(layers, tokens);
  return parameters(layers);
}

Parameters plain_gradients(const Layers& layers) {
  const ops::PlainScope plain;
  return accumulate(layers);
}

/// Latent attention with a plain `q_proj`, and with values that are wider than the keys.
DecoderConfig latent_without_query_rank() {
  DecoderConfig config = kOddLatent;
  config.latent_attention = LatentAttention{.key_value_rank = 5, .rope_dim = 4, .value_dim = 17, .interleaved = false};
  return config;
}

TEST(Decoder, FusedGradientsEqualPlainOnes) {
  DecoderConfig tied = kOddLlama;
  tied.tied_head = true;
  tied.head_dim = 16;
  tied.rope_scaling = RopeScaling{.original_seq_len = 32};
  for (const DecoderConfig& config : {kOddLlama, tied, kOddGpt2, kOddBiased, kOddGemma, kOddOlmo, kOddLatent}) {
    SCOPED_TRACE(config.family.name);
    expect_gradients(accumulate(with_values(decoder_layers(config))),
                     plain_gradients(with_values(decoder_layers(config))));
  }
}

TEST(Decoder, DecodingInPiecesGivesTheLogitsOfTheWholeSequence) {
  const at::NoGradGuard no_grad;
  const at::Tensor tokens = some_tokens(2, 30, 1);
  NamedTensors named = named_inputs(tokens);
  for (const DecoderConfig& config : kOddDecoders) {
    const Layers layers = with_values(decoder_layers(config));
    for (const Layer& layer : layers) layer.module().eval();
    const at::Tensor whole = forward(layers, {tokens}, named)[0];
    Decoding decoding;
    Tensors pieces;
    for (const at::Tensor& piece : tokens.split_with_sizes({5, 1, 1, 20, 3}, 1)) {
      pieces.push_back(forward(layers, {piece}, named)[0]);
      decoding.advance(piece.size(1));
    }
    EXPECT_TRUE(close(at::cat(pieces, 1), whole)) << config.family.name;
  }
}

TEST(Decoder, AKeyBiasHasAGradientOnlyWithRope) {
  const auto gradient_of = [](const DecoderConfig& config, const std::string& name) {
    const Parameters all = accumulate(with_values(decoder_layers(config)));
    return std::ranges::find(all, name, &Parameter::name)->tensor().grad();
  };
  EXPECT_FALSE(gradient_of(kOddGpt2, "h.0.attn.k_proj.bias").defined());
  EXPECT_GT(gradient_of(kOddBiased, "layers.0.self_attn.k_proj.bias").norm().item<double>(), 1e-3);
}

TEST(Decoder, UnderTensorParallelismHasTheGradientsOfOneProcess) {
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [](const Group& world) {
      for (const DecoderConfig& config : {kOddGemma, kOddOlmo, kOddLatent, latent_without_query_rank()}) {
        for (const bool sequence_parallel : {false, true}) {
          SCOPED_TRACE(config.family.name);
          const Layers layers = with_values(decoder_layers(config, DecoderOutput::Loss));
          parallelize(layers, world, decoder_plan(config, sequence_parallel));
          expect_gradients(accumulate(layers), plain_gradients(with_values(decoder_layers(config))));
        }
      }
    });
  }
}

TEST(Decoder, ASlidingBlockForgetsTheTokensBehindItsWindow) {
  DecoderConfig config = kOddLlama;
  config.sliding_window = 5;
  const Layers layers = with_values(decoder_layers(config));
  const at::Tensor tokens = some_tokens(1, 30, 1);
  const at::Tensor other = tokens.clone();
  other[0][10] = (tokens[0][10] + 1) % 67;
  const at::Tensor changed = forward(layers, {tokens})[0].ne(forward(layers, {other})[0]).any(2).flatten();
  // Each of the two blocks carries the change four positions further.
  EXPECT_TRUE(at::equal(changed.nonzero().flatten(), at::arange(10, 19)));
}

TEST(Decoder, RefusesSettingsThatDoNotFitItsBlocksOrHeads) {
  const auto with = [](const auto& change) {
    DecoderConfig config = kOddLlama;
    change(config);
    return [config] { decoder_layers(config); };
  };
  EXPECT_THAT(with([](auto& config) { config.rope_blocks = {true}; }), throws("rope_blocks", "2 layers"));
  EXPECT_THAT(with([](auto& config) { config.sliding_blocks = {true, false}; }), throws("sliding_blocks", "lacks"));
  EXPECT_THAT(with([](auto& config) { config.rotary_fraction = 0.5; }), throws("even", "but is 3"));
  EXPECT_THAT(with([](auto& config) { config.logit_soft_cap = -1; }), throws("logit_soft_cap"));
  const RopeScaling too_few{.type = RopeScaling::Type::LongRope, .short_factor = {1, 2}};
  EXPECT_THAT(with([&](auto& config) { config.rope_scaling = too_few; }), throws("short_factor", "3 pairs", "has 2"));
}

TEST(Decoder, ALimitClampsWhatCoreAttentionGetsWithAndWithoutNorms) {
  for (DecoderConfig config : {kOddLlama, kOddGemma, kOddOlmo}) {
    config.qkv_limit = 0.25;
    const Layers layers = with_values(decoder_layers(config));
    std::vector<double> largest;
    hookable(layers, "layers.1.self_attn.core_attention").add_hook([&](const Hookable::Forward& inner, Tensors inputs) {
      for (size_t i = 0; i < 3; ++i) largest.push_back(inputs[i].abs().max().item<double>());
      return inner(std::move(inputs));
    });
    train_on(layers);
    EXPECT_THAT(largest, ::testing::ElementsAre(0.25, 0.25, 0.25)) << config.family.name;
  }
}

TEST(Decoder, RefusesLatentAttentionThatDoesNotFitItsHeads) {
  const auto with = [](const auto& change) {
    DecoderConfig config = kOddLatent;
    change(config);
    return [config] { decoder_layers(config); };
  };
  EXPECT_THAT(with([](auto& config) { config.latent_attention->rope_dim = 12; }), throws("rope_dim", "head_dim of 11"));
  EXPECT_THAT(with([](auto& config) { config.latent_attention->rope_dim = 5; }), throws("rope_dim must be even"));
  EXPECT_THAT(with([](auto& config) { config.latent_attention->value_dim = 0; }), throws("value_dim"));
  EXPECT_THAT(with([](auto& config) { config.kv_heads = 1; }), throws("kv_heads is 1"));
  EXPECT_THAT(with([](auto& config) { config.family = kQwen3Family; }), throws("qk_norm"));
}

TEST(Gpt2, HasItsOwnLayerAndParameterNames) {
  DecoderConfig config = kOddGpt2;
  config.layers = 1;
  const Layers layers = decoder_layers(config);
  std::vector<std::string> names;
  for (const Layer& layer : layers) names.push_back(layer.name());
  EXPECT_THAT(names, ::testing::ElementsAre("wte", "wpe", "h.0", "ln_f", "lm_head"));
  EXPECT_EQ(layers[2].parts().at(1).name(), "h.0.mlp");

  std::vector<std::string> expected = {"wte.weight", "wpe.weight"};
  for (const char* module : {"h.0.ln_1", "h.0.attn.q_proj", "h.0.attn.k_proj", "h.0.attn.v_proj", "h.0.attn.c_proj",
                             "h.0.ln_2", "h.0.mlp.c_fc", "h.0.mlp.c_proj", "ln_f"}) {
    for (const char* kind : {"weight", "bias"}) expected.push_back(fmt::format("{}.{}", module, kind));
  }
  names.clear();
  for (const Parameter& parameter : parameters(layers)) names.push_back(parameter.name());
  EXPECT_EQ(names, expected);
}

TEST(Gpt2, RefusesSettingsAndInputsThatDoNotFitItsPositions) {
  EXPECT_THAT([] { train_on(initialized(kOddGpt2), some_tokens(1, 101, 1)); }, throws("GPT-2", "at most 100 tokens"));
  DecoderConfig config = kOddGpt2;
  config.rope_scaling = RopeScaling();
  EXPECT_THAT([&] { decoder_layers(config); }, throws("GPT-2 has no RoPE"));
  config.max_positions = 0;
  EXPECT_THAT([&] { decoder_layers(config); }, throws("max_positions must be positive"));
  config.family = kLlamaFamily;
  EXPECT_THAT([&] { decoder_layers(config); }, throws("embedding_dropout"));
}

TEST(Llama, TrainsInBfloat16) {
  const Layers layers = initialized(kOddLlama);
  for (const Layer& layer : layers) layer.module().to(at::kBFloat16);
  expect_gradients(accumulate(layers), plain_gradients(initialized(kOddLlama)), 3e-2);
}

TEST(Llama, SplitBackwardEqualsTheWholeOne) {
  const Layers whole = initialized(kOddLlama);
  const Layers split = initialized(kOddLlama);
  for (const uint64_t seed : {1, 2}) {
    const at::Tensor input = random({2, 40, kOddLlama.dim}, seed).requires_grad_();
    const Tensors grad{random({2, 40, kOddLlama.vocab_size}, 3)};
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
  const Layers layers = initialized(kOddLlama);
  const at::Tensor tokens = some_tokens(2, 90, 1);
  EXPECT_TRUE(close(forward(layers, {tokens.narrow(1, 0, 37)})[0], forward(layers, {tokens})[0].narrow(1, 0, 37)));
}

TEST(Llama, AsOneModuleHasHuggingFacesNamesAndTheLayersValues) {
  LlamaConfig config = kOddLlama;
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
    LlamaConfig config = kOddLlama;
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
