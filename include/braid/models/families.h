#pragma once

/// \file
/// The table of model families. Every family is the same decoder (decoder.h) with other settings.

#include <cstdint>
#include <string_view>

namespace braid {

/// What a model family chooses, apart from its sizes. The defaults are Llama's.
struct Family {
  /// The kind of every norm in the model.
  enum class Norm : uint8_t {
    RmsNorm,        ///< Divides by the root mean square, and multiplies by the weight.
    OffsetRmsNorm,  ///< An RMSNorm that multiplies by 1 + weight, and whose weight starts at 0.
    LayerNorm,      ///< PyTorch's `LayerNorm`, with a bias.
  };
  /// What a block normalises.
  enum class NormPlace : uint8_t {
    Input,   ///< The inputs of attention and of the MLP.
    Output,  ///< The outputs of attention and of the MLP, before they are added to the residual stream.
    Both,    ///< Both the inputs and the outputs.
  };
  /// The norms `q_norm` and `k_norm`, which come before RoPE.
  enum class QkNorm : uint8_t {
    None,      ///< Queries and keys are not normalised.
    EachHead,  ///< Each head is normalised by itself.
    AllHeads,  ///< All heads of a token are normalised together.
  };
  /// The MLP's activation.
  enum class Activation : uint8_t {
    SwiGlu,    ///< `silu(gate) * up`, with a `gate_proj` beside the up projection.
    GeGlu,     ///< `gelu_tanh(gate) * up`, with a `gate_proj` beside the up projection.
    GeluTanh,  ///< `gelu_tanh(up)`, with no gate.
  };
  /// How the model knows a token's position.
  enum class Positions : uint8_t {
    Rope,     ///< Attention rotates the queries and keys.
    Learned,  ///< A trained embedding of the position is added to the token's embedding.
  };
  /// How the initial weights are drawn.
  enum class Initialization : uint8_t {
    Torchtitan,  ///< As torchtitan draws Llama's.
    Gpt2,        ///< As the GPT-2 paper describes.
  };

  /// The names of the layers and modules whose names differ between families. A parameter's first values and a
  /// checkpoint's keys depend on them. The other modules, such as `q_proj` and `lm_head`, have transformers' names.
  /// Without norms on the inputs, `attention_norm` and `mlp_norm` are modules that return their input.
  struct Names {
    std::string_view embedding = "embed_tokens";          ///< The layer of token embeddings.
    std::string_view positions = "embed_positions";       ///< The layer of learned positions, if the family has one.
    std::string_view blocks = "layers";                   ///< Block i is the layer `BLOCKS.i`.
    std::string_view attention_norm = "input_layernorm";  ///< A block's norm before attention.
    std::string_view attention = "self_attn";             ///< A block's attention module.
    std::string_view attention_output = "o_proj";         ///< The output projection inside attention.
    std::string_view attention_output_norm = "post_attention_layernorm";  ///< A block's norm after attention.
    std::string_view mlp_norm = "post_attention_layernorm";               ///< A block's norm before the MLP.
    std::string_view mlp_up = "up_proj";                                  ///< The MLP's projection that widens.
    std::string_view mlp_down = "down_proj";  ///< The MLP's projection back to the model's width.
    std::string_view mlp_output_norm = "post_feedforward_layernorm";  ///< A block's norm after the MLP.
    std::string_view final_norm = "norm";  ///< The layer between the last block and `lm_head`.
  };

  std::string_view name;                       ///< The family's name in messages.
  Norm norm = Norm::RmsNorm;                   ///< The kind of every norm.
  NormPlace norm_place = NormPlace::Input;     ///< Where a block has its norms.
  QkNorm qk_norm = QkNorm::None;               ///< Whether and how queries and keys are normalised.
  Activation activation = Activation::SwiGlu;  ///< The activation of every MLP.
  Positions positions = Positions::Rope;       ///< How positions enter the model.
  bool qkv_bias = false;                       ///< Whether `q_proj`, `k_proj` and `v_proj` have biases.
  bool attention_output_bias = false;          ///< Whether attention's output projection has a bias.
  bool mlp_bias = false;                       ///< Whether the MLP's projections have biases.
  bool scales_embedding = false;  ///< Whether embeddings are multiplied by sqrt(dim), rounded to their dtype.
  /// With n above 0, every n-th block ignores the model's sliding window, unless `DecoderConfig` lists the blocks.
  int64_t full_attention_interval = 0;
  /// With n above 0, every n-th block has no RoPE, unless `DecoderConfig` lists the blocks.
  int64_t no_rope_interval = 0;
  Initialization initialization = Initialization::Torchtitan;  ///< How `initialize` draws the weights.
  Names names;                                                 ///< The names of the layers and modules.

  /// Whether the MLP has a `gate_proj`.
  constexpr bool has_gated_mlp() const { return activation != Activation::GeluTanh; }
};

/// Llama: RMSNorm on the inputs, SwiGLU, RoPE, and no biases.
inline constexpr Family kLlamaFamily{.name = "Llama"};
/// Mistral: Llama's architecture, in which `DecoderConfig::sliding_window` applies to every block.
inline constexpr Family kMistralFamily{.name = "Mistral"};
/// Phi-3: Llama's architecture. Its Hugging Face files hold fused projections, which are separate modules here.
inline constexpr Family kPhi3Family{.name = "Phi-3"};
/// Granite: Llama's architecture, with the multipliers that `DecoderConfig` sets.
inline constexpr Family kGraniteFamily{.name = "Granite"};
/// Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.
inline constexpr Family kQwen2Family{.name = "Qwen2", .qkv_bias = true};
/// Qwen3: Llama with a norm on each query head and each key head.
inline constexpr Family kQwen3Family{.name = "Qwen3", .qk_norm = Family::QkNorm::EachHead};
/// SmolLM3: Llama without RoPE in every fourth block.
inline constexpr Family kSmolLm3Family{.name = "SmolLM3", .no_rope_interval = 4};

/// Gemma 2: norms before and after attention and the MLP, GeGLU, and a sliding window in every other block.
inline constexpr Family kGemma2Family{.name = "Gemma 2",
                                      .norm = Family::Norm::OffsetRmsNorm,
                                      .norm_place = Family::NormPlace::Both,
                                      .activation = Family::Activation::GeGlu,
                                      .scales_embedding = true,
                                      .full_attention_interval = 2,
                                      .names = {.mlp_norm = "pre_feedforward_layernorm"}};

/// Gemma 3: Gemma 2 with a norm on each query and key head, and a sliding window in five of every six blocks.
inline constexpr Family kGemma3Family{.name = "Gemma 3",
                                      .norm = Family::Norm::OffsetRmsNorm,
                                      .norm_place = Family::NormPlace::Both,
                                      .qk_norm = Family::QkNorm::EachHead,
                                      .activation = Family::Activation::GeGlu,
                                      .scales_embedding = true,
                                      .full_attention_interval = 6,
                                      .names = {.mlp_norm = "pre_feedforward_layernorm"}};

/// OLMo 2: norms on the outputs of attention and the MLP, and a norm over all query heads and over all key heads.
inline constexpr Family kOlmo2Family{.name = "OLMo 2",
                                     .norm_place = Family::NormPlace::Output,
                                     .qk_norm = Family::QkNorm::AllHeads,
                                     .names = {.attention_norm = "attention_input", .mlp_norm = "mlp_input"}};

/// OLMo 3: OLMo 2 with a sliding window in three of every four blocks.
inline constexpr Family kOlmo3Family{.name = "OLMo 3",
                                     .norm_place = Family::NormPlace::Output,
                                     .qk_norm = Family::QkNorm::AllHeads,
                                     .full_attention_interval = 4,
                                     .names = kOlmo2Family.names};

/// Mixtral: Mistral's architecture, with the experts that `DecoderConfig::experts` sets.
inline constexpr Family kMixtralFamily{.name = "Mixtral"};
/// Qwen3-MoE: Qwen3's architecture, with the experts that `DecoderConfig::experts` sets.
inline constexpr Family kQwen3MoeFamily{.name = "Qwen3-MoE", .qk_norm = Family::QkNorm::EachHead};
/// OLMoE: Llama with OLMo 2's norms over all heads, and with the experts that `DecoderConfig::experts` sets.
inline constexpr Family kOlmoeFamily{.name = "OLMoE", .qk_norm = Family::QkNorm::AllHeads};
/// DeepSeek-V3: Llama with `DecoderConfig::latent_attention` and `DecoderConfig::experts`.
inline constexpr Family kDeepSeekV3Family{.name = "DeepSeek-V3"};

/// GPT-2: LayerNorm, learned positions, an MLP without a gate, and biases on all projections in the blocks.
inline constexpr Family kGpt2Family{.name = "GPT-2",
                                    .norm = Family::Norm::LayerNorm,
                                    .activation = Family::Activation::GeluTanh,
                                    .positions = Family::Positions::Learned,
                                    .qkv_bias = true,
                                    .attention_output_bias = true,
                                    .mlp_bias = true,
                                    .initialization = Family::Initialization::Gpt2,
                                    .names = {.embedding = "wte",
                                              .positions = "wpe",
                                              .blocks = "h",
                                              .attention_norm = "ln_1",
                                              .attention = "attn",
                                              .attention_output = "c_proj",
                                              .mlp_norm = "ln_2",
                                              .mlp_up = "c_fc",
                                              .mlp_down = "c_proj",
                                              .final_norm = "ln_f"}};

}  // namespace braid
