#pragma once

// The table of model families. Every family is the same decoder (decoder.h) with other settings.

#include <cstdint>
#include <string_view>

namespace braid {

/// What a model family chooses, apart from its sizes. The defaults are Llama's.
struct Family {
  enum class Norm : uint8_t { RmsNorm, LayerNorm };
  /// The MLP's activation. An MLP with `SwiGlu` has a `gate_proj` beside its up projection.
  enum class Activation : uint8_t { SwiGlu, GeluTanh };
  enum class Positions : uint8_t { Rope, Learned };
  /// How first weights are drawn: as torchtitan draws Llama's, or as the GPT-2 paper describes.
  enum class Initialization : uint8_t { Torchtitan, Gpt2 };

  /// The names of the layers and modules whose names differ between families. A parameter's first values and a
  /// checkpoint's keys depend on them. Every family has `q_proj`, `k_proj`, `v_proj` and `lm_head`.
  struct Names {
    std::string_view embedding = "embed_tokens";
    std::string_view positions = "embed_positions";  ///< The layer of learned positions, if the family has one.
    std::string_view blocks = "layers";              ///< Block i is the layer `<blocks>.<i>`.
    std::string_view attention_norm = "input_layernorm";
    std::string_view attention = "self_attn";
    std::string_view attention_output = "o_proj";
    std::string_view mlp_norm = "post_attention_layernorm";
    std::string_view mlp_up = "up_proj";
    std::string_view mlp_down = "down_proj";
    std::string_view final_norm = "norm";
  };

  std::string_view name;  ///< The family's name in messages.
  Norm norm = Norm::RmsNorm;
  Activation activation = Activation::SwiGlu;
  Positions positions = Positions::Rope;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  Initialization initialization = Initialization::Torchtitan;
  Names names;
};

inline constexpr Family kLlamaFamily{.name = "Llama"};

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
