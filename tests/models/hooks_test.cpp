#include "tests/models/fixture.h"

namespace braid::test {
namespace {

constexpr double kHookFactor = 1.5;

/// Returns the gradients of a model in which the module `name` has its weight and bias multiplied by kHookFactor, with
/// respect to the values before that. Plain operators compute them, with no hook.
Parameters gradients_with_scaled_module(const DecoderConfig& config, const std::string& name) {
  const ops::PlainScope plain;
  const Layers layers = with_values(decoder_layers(config));
  Parameters scaled = parameters(layers);
  std::erase_if(scaled, [&](const Parameter& parameter) { return !parameter.name().starts_with(name + "."); });
  for (const Parameter& parameter : scaled) parameter.tensor().detach().mul_(kHookFactor);
  train_on(layers);
  for (const Parameter& parameter : scaled) {
    if (parameter.tensor().grad().defined()) parameter.tensor().grad().mul_(kHookFactor);
  }
  return parameters(layers);
}

/// A hook lets a key's bias into the sums, where its gradient is rounding noise if the model has no RoPE.
void drop_noise_of_key_bias(const Layers& layers) {
  for (const Parameter& parameter : parameters(layers)) {
    at::Tensor& gradient = parameter.tensor().mutable_grad();
    if (!parameter.name().ends_with(".attn.k_proj.bias") || !gradient.defined()) continue;
    EXPECT_LT(gradient.abs().max().item<double>(), 1e-5);
    gradient.reset();
  }
}

void expect_hooks_reach_the_gradients(DecoderConfig config, const std::vector<std::string>& modules) {
  config.tied_head = false;
  for (const std::string& name : modules) {
    const Parameters expected = gradients_with_scaled_module(config, name);
    for (const DecoderOutput output : {DecoderOutput::Logits, DecoderOutput::Loss}) {
      SCOPED_TRACE(name);
      const Layers layers = with_values(decoder_layers(config, output));
      int calls = 0;
      hookable(layers, name).add_hook([&calls](const Hookable::Forward& inner, Tensors inputs) {
        ++calls;
        return Tensors{inner(std::move(inputs))[0] * kHookFactor};
      });
      train_on(layers);
      EXPECT_EQ(calls, 1);
      drop_noise_of_key_bias(layers);
      expect_gradients(parameters(layers), expected);
    }
  }
}

TEST(Hooks, OnEachOfLlamasModulesRunAndReachTheGradients) {
  for (const DecoderConfig& config : {kOddLlama, kOddBiased}) {
    expect_hooks_reach_the_gradients(
        config, {"embed_tokens", "layers.1.input_layernorm", "layers.1.self_attn.q_proj", "layers.1.self_attn.k_proj",
                 "layers.1.self_attn.v_proj", "layers.1.self_attn.o_proj", "layers.0.mlp.gate_proj",
                 "layers.0.mlp.up_proj", "layers.0.mlp.down_proj", "norm", "lm_head"});
  }
}

TEST(Hooks, OnEachOfGpt2sProjectionsRunAndReachTheGradients) {
  expect_hooks_reach_the_gradients(kOddGpt2, {"h.1.attn.q_proj", "h.1.attn.k_proj", "h.1.attn.v_proj",
                                              "h.1.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj", "lm_head"});
}

TEST(Hooks, OnAttentionSeeQueriesKeysAndValues) {
  for (const DecoderConfig& config : {kOddLlama, kOddGpt2, kOddBiased}) {
    const DecoderConfig sizes = config.resolved();
    const std::string attention = fmt::format("{}.1.{}", sizes.family.names.blocks, sizes.family.names.attention);
    for (const size_t changed : {0, 1, 2}) {
      const std::string projection = fmt::format("{}.{}_proj", attention, "qkv"[changed]);
      SCOPED_TRACE(projection);
      const Layers layers = with_values(decoder_layers(config));
      hookable(layers, attention + ".core_attention").add_hook([&](const Hookable::Forward& inner, Tensors inputs) {
        const int64_t heads = changed == 0 ? sizes.heads : sizes.kv_heads;
        EXPECT_THAT(inputs[changed].sizes().vec(), ::testing::ElementsAre(3, 21, heads, sizes.head_dim));
        inputs[changed] = inputs[changed] * kHookFactor;
        return inner(std::move(inputs));
      });
      train_on(layers);
      expect_gradients(parameters(layers), gradients_with_scaled_module(config, projection));
    }
  }
}

}  // namespace
}  // namespace braid::test
