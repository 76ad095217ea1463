// LoRA on braid's decoder.

#include <braid/nn/recompute.h>

#include "tests/lora/fixture.h"
#include "tests/models/fixture.h"
#include "tests/ops/peak_bytes.h"

#include <ATen/ATen.h>

namespace braid::test {
namespace {

Layers adapted_decoder(const DecoderConfig& config, const LoraOptions& options) {
  const Layers layers = decoder_layers(config, DecoderOutput::Loss);
  add_lora(layers, options);
  return layers;
}

const std::vector<LoraOptions> kLoraCases = {
    {.rank = 3},
    {.rank = 5, .alpha = 3, .targets = {"k_proj", "lm_head"}, .dropout = 0.2},
    {.rank = 2, .dropout = 0.3, .fused = {{"qkv_proj", {"q_proj", "k_proj", "v_proj"}}}},
    {.rank = 2, .targets = {"qkv_proj"}, .fused = {{"qkv_proj", {"q_proj", "k_proj", "v_proj"}}}}};
const std::vector<LoraOptions> kLatentLoraCases = {
    {.rank = 3}, {.rank = 2, .targets = {"q_b_proj", "kv_a_proj_with_mqa"}, .dropout = 0.2}};

TEST(LoraDecoder, GivesThePlainGradientsAloneRecomputedAndTensorParallel) {
  for (const DecoderConfig& config : kOddDecoders) {
    const std::vector<LoraOptions>& cases = config.latent_attention ? kLatentLoraCases : kLoraCases;
    for (size_t i = 0; i < cases.size(); ++i) {
      SCOPED_TRACE(fmt::format("{}, case {}", config.family.name, i));
      const Layers plain = with_values(adapted_decoder(config, cases[i]));
      const at::Tensor loss = [&] {
        const ops::PlainScope scope;
        return train_on(plain);
      }();
      const auto expect_plain = [&](const Layers& layers) {
        EXPECT_TRUE(close(train_on(with_values(layers)), loss));
        expect_gradients(parameters(layers), parameters(plain), 1e-4);
      };
      for (const Recompute mode : {Recompute::None, Recompute::Selective}) {
        const Layers layers = adapted_decoder(config, cases[i]);
        recompute(layers, mode);
        expect_plain(layers);
      }
      on_ranks(i % 2 == 0 ? 4 : 2, [&](const Group& world) {
        const Layers layers = adapted_decoder(config, cases[i]);
        parallelize(layers, world, decoder_plan(config, /*sequence_parallel=*/i < 2));
        expect_plain(layers);
      });
    }
  }
}

TEST(LoraDecoder, MergedWeightsGiveTheSameLoss) {
  for (LoraOptions options : kLoraCases) {
    options.dropout = 0;
    const Layers layers = with_values(adapted_decoder(kOddLlama, options));
    const at::Tensor loss = train_on(layers);
    merge_lora(layers);
    EXPECT_EQ(names_of(parameters(layers)), names_of(parameters(decoder_layers(kOddLlama))));
    const at::Tensor tokens = some_tokens(3, 21, 1);
    EXPECT_TRUE(close(forward(layers, {tokens}, named_inputs(tokens)).back(), loss));
  }
  const Layers tied = with_values(adapted_decoder(kOddGemma, {.targets = {"lm_head"}}));
  EXPECT_THAT([&] { merge_lora(tied); }, throws("'lm_head'", "tied"));
}

TEST(LoraDecoder, FusedModulesShareOneA) {
  DecoderConfig config = kOddLlama;
  config.layers = 1;
  EXPECT_THAT(
      names_of(trainable(parameters(adapted_decoder(config, kLoraCases[3])))),
      ::testing::ElementsAre("layers.0.self_attn.q_proj.lora_A.weight", "layers.0.self_attn.q_proj.lora_B.weight",
                             "layers.0.self_attn.k_proj.lora_B.weight", "layers.0.self_attn.v_proj.lora_B.weight"));
}

TEST(LoraDecoder, NothingBelowTheFirstAdapterHasABackward) {
  const Layers layers = with_values(adapted_decoder(kOddLlama, {.targets = {"layers.1.mlp.down_proj"}}));
  const Tensors below = forward({layers[0], layers[1]}, {some_tokens(3, 21, 1)});
  EXPECT_FALSE(below[0].requires_grad());
  EXPECT_EQ(layers[2](below)[0].grad_fn()->name(), "AdaptedLinearBackward");
}

TEST(LoraDecoder, AFrozenWeightKeepsNoInput) {
  const at::Tensor weight = random({64, 64}, 1) / 8;
  const at::Tensor input = random({256, 64}, 2).requires_grad_();
  const int64_t peak = peak_bytes([&] {
    at::Tensor x = input;
    for (int i = 0; i < 10; ++i) x = ops::linear(x, weight);
  });
  EXPECT_LE(peak, 2 * input.nbytes());
}

}  // namespace
}  // namespace braid::test
