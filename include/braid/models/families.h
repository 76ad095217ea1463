#pragma once

// The table of model families. Every family is the same decoder (decoder.h) with other settings.

#include <cstdint>
#include <string_view>

namespace braid {

/// What a model family chooses, apart from its sizes. The defaults are Llama's.
struct Family {
  /// `OffsetRmsNorm` multiplies by 1 + weight, and its weight starts at 0.
  enum class Norm : uint8_t { RmsNorm, OffsetRmsNorm, LayerNorm };
  /// Whether a block normalises the inputs of its attention and its MLP, their outputs, or both.
  enum class NormPlace : uint8_t { Input, Output, Both };
  /// The norms `q_norm` and `k_norm`, which come before RoPE: over each head by itself, or over all heads together.
  enum class QkNorm : uint8_t { None, EachHead, AllHeads };
  /// The MLP's activation. An MLP with `SwiGlu` or `GeGlu` has a `gate_proj` beside its up projection.
  enum class Activation : uint8_t { SwiGlu, GeGlu, GeluTanh };
  enum class Positions : uint8_t { Rope, Learned };
  /// How first weights are drawn: as torchtitan draws Llama's, or as the GPT-2 paper describes.
  enum class Initialization : uint8_t { Torchtitan, Gpt2 };

  /// The names of the layers and modules whose names differ between families. A parameter's first values and a
  /// checkpoint's keys depend on them. Every family has `q_proj`, `k_proj`, `v_proj` and `lm_head`. Without norms on
  /// the inputs, `attention_norm` and `mlp_norm` are modules that return their input.
  struct Names {
    std::string_view embedding = "embed_tokens";
    std::string_view positions = "embed_positions";  ///< The layer of learned positions, if the family has one.
    std::string_view blocks = "layers";              ///< Block i is the layer `<blocks>.<i>`.
    std::string_view attention_norm = "input_layernorm";
    std::string_view attention = "self_attn";
    std::string_view attention_output = "o_proj";
    std::string_view attention_output_norm = "post_attention_layernorm";
    std::string_view mlp_norm = "post_attention_layernorm";
    std::string_view mlp_up = "up_proj";
    std::string_view mlp_down = "down_proj";
    std::string_view mlp_output_norm = "post_feedforward_layernorm";
    std::string_view final_norm = "norm";
  };

  std::string_view name;  ///< The family's name in messages.
  Norm norm = Norm::RmsNorm;
  NormPlace norm_place = NormPlace::Input;
  QkNorm qk_norm = QkNorm::None;
  Activation activation = Activation::SwiGlu;
  Positions positions = Positions::Rope;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool scales_embedding = false;  ///< Whether embeddings are multiplied by sqrt(dim), rounded to their dtype.
  /// With n above 0, every n-th block ignores the model's sliding window, unless `DecoderConfig` lists the blocks.
  int64_t full_attention_interval = 0;
  /// With n above 0, every n-th block has no RoPE, unless `DecoderConfig` lists the blocks.
  int64_t no_rope_interval = 0;
  Initialization initialization = Initialization::Torchtitan;
  Names names;

  constexpr bool has_gated_mlp() const { return activation != Activation::GeluTanh; }
};

inline constexpr Family kLlamaFamily{.name = "Llama"};
inline constexpr Family kMistralFamily{.name = "Mistral"};
inline constexpr Family kPhi3Family{.name = "Phi-3"};
inline constexpr Family kGraniteFamily{.name = "Granite"};
inline constexpr Family kQwen2Family{.name = "Qwen2", .qkv_bias = true};
inline constexpr Family kQwen3Family{.name = "Qwen3", .qk_norm = Family::QkNorm::EachHead};
inline constexpr Family kSmolLm3Family{.name = "SmolLM3", .no_rope_interval = 4};

inline constexpr Family kGemma2Family{.name = "Gemma 2",
                                      .norm = Family::Norm::OffsetRmsNorm,
                                      .norm_place = Family::NormPlace::Both,
                                      .activation = Family::Activation::GeGlu,
                                      .scales_embedding = true,
                                      .full_attention_interval = 2,
                                      .names = {.mlp_norm = "pre_feedforward_layernorm"}};

inline constexpr Family kGemma3Family{.name = "Gemma 3",
                                      .norm = Family::Norm::OffsetRmsNorm,
                                      .norm_place = Family::NormPlace::Both,
                                      .qk_norm = Family::QkNorm::EachHead,
                                      .activation = Family::Activation::GeGlu,
                                      .scales_embedding = true,
                                      .full_attention_interval = 6,
                                      .names = {.mlp_norm = "pre_feedforward_layernorm"}};

inline constexpr Family kOlmo2Family{.name = "OLMo 2",
                                     .norm_place = Family::NormPlace::Output,
                                     .qk_norm = Family::QkNorm::AllHeads,
                                     .names = {.attention_norm = "attention_input", .mlp_norm = "mlp_input"}};

inline constexpr Family kOlmo3Family{.name = "OLMo 3",
                                     .norm_place = Family::NormPlace::Output,
                                     .qk_norm = Family::QkNorm::AllHeads,
                                     .full_attention_interval = 4,
                                     .names = kOlmo2Family.names};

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
