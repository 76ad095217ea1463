// The trainer's table of architectures. docs/models.md says how to add a row.

#include "hub/architecture.h"

namespace braid::train {
namespace {

Architecture llama_row() {
  return {
      .name = "llama",
      .transformers_class = "LlamaForCausalLM",
      .defaults = {.rope_theta = 10000, .norm_eps = 1e-6, .max_positions = 2048, .family = kLlamaFamily},
      .fixed = {{"hidden_act", {"silu"}},
                {"attention_bias", {false}},
                {"mlp_bias", {false}},
                {"attention_dropout", {0}},
                {"rope_interleaved", {false}}},
      .harmless = {"pretraining_tp", "is_llama_config", "max_sequence_length"},
      // clang-format off
          .flavours = {
    {"tiny",  {.vocab_size = 256,  .dim = 128, .layers = 4, .heads = 4,  .ffn_dim = 384}},
    {"debug", {.vocab_size = 2048, .dim = 256, .layers = 8, .heads = 16, .ffn_dim = 768}},
    {"small", {.vocab_size = 8192, .dim = 512, .layers = 8, .heads = 8,  .kv_heads = 4, .ffn_dim = 1536}},
    {"135M",  {.vocab_size = 49152, .dim = 576, .layers = 30, .heads = 9, .kv_heads = 3, .ffn_dim = 1536,
               .rope_theta = 100000, .tied_head = true}},
    {"1B",    {.vocab_size = 128256, .dim = 2048, .layers = 16, .heads = 32, .kv_heads = 8, .ffn_dim = 8192,
               .rope_scaling = RopeScaling{.factor = 32}, .tied_head = true}},
    {"8B",    {.vocab_size = 128256, .dim = 4096, .layers = 32, .heads = 32, .kv_heads = 8, .ffn_dim = 14336,
               .rope_scaling = RopeScaling{}}},
    {"70B",   {.vocab_size = 128256, .dim = 8192, .layers = 80, .heads = 64, .kv_heads = 8, .ffn_dim = 28672,
               .rope_scaling = RopeScaling{}}},
    {"405B",  {.vocab_size = 128256, .dim = 16384, .layers = 126, .heads = 128, .kv_heads = 8, .ffn_dim = 53248,
               .rope_scaling = RopeScaling{}}}}};
  // clang-format on
}

Architecture gpt2_row() {
  const auto gpt2 = [](int64_t dim, int64_t layers, int64_t heads, int64_t vocabulary = 50257,
                       int64_t positions = 1024) {
    return DecoderConfig{.vocab_size = vocabulary,
                         .dim = dim,
                         .layers = layers,
                         .heads = heads,
                         .tied_head = true,
                         .max_positions = positions,
                         .embedding_dropout = 0.1,
                         .attention_dropout = 0.1,
                         .residual_dropout = 0.1,
                         .family = kGpt2Family};
  };
  return {.name = "gpt2",
          .transformers_class = "GPT2LMHeadModel",
          .defaults = gpt2(768, 12, 12),
          .ffn_per_dim = 4,
          .names = {.dim = "n_embd",
                    .layers = "n_layer",
                    .heads = "n_head",
                    .kv_heads = nullptr,
                    .head_dim = nullptr,
                    .ffn_dim = "n_inner",
                    .max_positions = "n_positions",
                    .norm_eps = "layer_norm_epsilon",
                    .padding_token = nullptr,
                    .embedding_dropout = "embd_pdrop",
                    .attention_dropout = "attn_pdrop",
                    .residual_dropout = "resid_pdrop"},
          .tensors = {.prefix = "transformer.", .transposed = true, .qkv = "c_attn"},
          .fixed = {{"activation_function", {"gelu_new", "gelu_pytorch_tanh"}},
                    {"scale_attn_weights", {true}},
                    {"scale_attn_by_inverse_layer_idx", {false}},
                    {"add_cross_attention", {false}}},
          .harmless = {"n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
                       "summary_proj_to_labels", "summary_type", "summary_use_proj"},
          .flavours = {{"gpt2-tiny", gpt2(128, 4, 4, /*vocabulary=*/257, /*positions=*/256)},
                       {"gpt2", gpt2(768, 12, 12)},
                       {"gpt2-medium", gpt2(1024, 24, 16)},
                       {"gpt2-large", gpt2(1280, 36, 20)},
                       {"gpt2-xl", gpt2(1600, 48, 25)}}};
}

}  // namespace

const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> table = {llama_row(), gpt2_row()};
  return table;
}

}  // namespace braid::train
