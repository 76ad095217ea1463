#pragma once

// Small decoders with sizes that few rank counts divide, and ways to run them.

#include <braid/models/decoder.h>
#include <braid/nn/dropout.h>
#include <braid/nn/hooked.h>
#include <braid/ops/ops.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {

inline const DecoderConfig kOddLlama{
    .vocab_size = 67, .dim = 54, .layers = 2, .heads = 9, .kv_heads = 3, .ffn_dim = 75};

inline const DecoderConfig kOddGpt2{.vocab_size = 67,
                                    .dim = 20,
                                    .layers = 2,
                                    .heads = 5,
                                    .ffn_dim = 35,
                                    .tied_head = true,
                                    .max_positions = 100,
                                    .embedding_dropout = 0.1,
                                    .attention_dropout = 0.2,
                                    .residual_dropout = 0.3,
                                    .family = kGpt2Family};

/// A family that is not in the table: RoPE and grouped heads, with biases.
inline const DecoderConfig kOddBiased{.vocab_size = 67,
                                      .dim = 24,
                                      .layers = 2,
                                      .heads = 4,
                                      .kv_heads = 2,
                                      .ffn_dim = 35,
                                      .padding_token = 40,
                                      .attention_dropout = 0.2,
                                      .family = {.name = "Biased", .qkv_bias = true, .mlp_bias = true}};

/// Norms on both sides and on each head, GeGLU, both soft caps, and a window with a RoPE of its own in block 0.
inline const DecoderConfig kOddGemma{
    .vocab_size = 67,
    .dim = 22,
    .layers = 2,
    .heads = 6,
    .kv_heads = 2,
    .head_dim = 10,
    .ffn_dim = 35,
    .rope_scaling = RopeScaling{.type = RopeScaling::Type::Yarn, .original_seq_len = 16},
    .tied_head = true,
    .family = kGemma3Family,
    .sliding_window = 7,
    .sliding_blocks = {true, false},
    .sliding_rope = Rope{.theta = 30},
    .attention_scale = 0.4,
    .attention_soft_cap = 2,
    .logit_soft_cap = 3};

/// Norms on the outputs and over all heads, every multiplier, and a partial RoPE in block 0 alone. Of four ranks, three
/// share the key head, and one has no head.
inline const DecoderConfig kOddOlmo{.vocab_size = 67,
                                    .dim = 22,
                                    .layers = 2,
                                    .heads = 3,
                                    .kv_heads = 1,
                                    .head_dim = 9,
                                    .ffn_dim = 35,
                                    .residual_dropout = 0.1,
                                    .family = kOlmo2Family,
                                    .rope_blocks = {true, false},
                                    .rotary_fraction = 0.7,
                                    .embedding_multiplier = 3,
                                    .residual_multiplier = 0.4,
                                    .logit_divisor = 1.5};

/// Latent attention with DeepSeek's YaRN, whose values are narrower than its keys. Of four ranks, one has no head.
inline const DecoderConfig kOddLatent{
    .vocab_size = 67,
    .dim = 22,
    .layers = 2,
    .heads = 3,
    .head_dim = 11,
    .ffn_dim = 35,
    .rope_scaling =
        RopeScaling{.type = RopeScaling::Type::Yarn, .original_seq_len = 16, .mscale = 1, .mscale_all_dim = 0.7},
    .attention_dropout = 0.2,
    .family = {.name = "Latent", .qkv_bias = true, .attention_output_bias = true},
    .latent_attention = LatentAttention{.query_rank = 13, .key_value_rank = 7, .rope_dim = 6, .value_dim = 9}};

inline const std::vector<DecoderConfig> kOddDecoders = {kOddLlama, kOddGpt2, kOddBiased,
                                                        kOddGemma, kOddOlmo, kOddLatent};

/// Gives every parameter, and so also every bias, values that depend only on its name.
inline Layers with_values(const Layers& layers) {
  for (const Parameter& parameter : parameters(layers)) {
    const at::Tensor noise = random(parameter.shape(), std::hash<std::string>()(parameter.name()) % 100000);
    const bool is_gain = parameter.shape().size() == 1 && parameter.name().ends_with(".weight");
    parameter.assign((0.15 * noise) + (is_gain ? 1 : 0));
  }
  return layers;
}

inline at::Tensor some_tokens(int64_t batch, int64_t length, uint64_t seed) {
  return (random({batch, length}, seed).abs() * 1e4).to(at::kLong) % 67;
}

/// Some of the targets are ignored.
inline NamedTensors named_inputs(const at::Tensor& tokens) {
  return {{kSampleKeys, sample_keys(1, 0, tokens.size(0))},
          {kTargets, tokens.roll(1).masked_fill(tokens % 5 == 0, ops::kIgnoreIndex)}};
}

/// Runs forward and backward of a decoder with either kind of output, and returns the loss.
inline at::Tensor train_on(const Layers& layers, const at::Tensor& tokens = some_tokens(3, 21, 1)) {
  NamedTensors named = named_inputs(tokens);
  const Tensors outputs = forward(layers, {tokens}, named);
  const at::Tensor loss = layers.back().adds_loss()
                              ? named.at(kAddedLoss)
                              : at::cross_entropy_loss(outputs[0].flatten(0, 1).to(at::kFloat),
                                                       named.at(kTargets).flatten(), {}, at::Reduction::Sum);
  (loss / 7).backward();
  return loss.detach();
}

/// Returns the module that has the global name `name`.
inline Hookable& hookable(const Layers& layers, const std::string& name) {
  for (const Layer& layer : layers) {
    for (const auto& item : layer.module().named_modules(layer.prefix())) {
      if (item.key() == name) return dynamic_cast<Hookable&>(*item.value());
    }
  }
  throw UsageError("the model has no module '{}'", name);
}

}  // namespace braid::test
