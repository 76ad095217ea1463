// The trainer's table of architectures. docs/models.md says how to add a row.

#include "hub/architecture.h"
#include "hub/expert_settings.h"
#include "hub/latent_settings.h"

namespace braid::train {
namespace {

// clang-format off
std::vector<Flavour> llama_flavours() {
  return {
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
               .rope_scaling = RopeScaling{}}}};
}

std::vector<Flavour> gpt2_flavours() {
  const auto gpt2 = [](int64_t dim, int64_t layers, int64_t heads, int64_t tokens = 50257, int64_t positions = 1024) {
    return DecoderConfig{.vocab_size = tokens, .dim = dim, .layers = layers, .heads = heads, .tied_head = true,
                         .max_positions = positions};
  };
  return {{"gpt2-tiny",   gpt2(128, 4, 4, /*tokens=*/257, /*positions=*/256)},
          {"gpt2",        gpt2(768, 12, 12)},
          {"gpt2-medium", gpt2(1024, 24, 16)},
          {"gpt2-large",  gpt2(1280, 36, 20)},
          {"gpt2-xl",     gpt2(1600, 48, 25)}};
}

Architecture llama() {
  return {.name = "llama", .transformers_class = "LlamaForCausalLM", .family = kLlamaFamily,
          .heads_must_divide_dim = true,
          .options = {option::activation(), option::attention_bias(), option::mlp_bias()},
          .fixed = {{"rope_interleaved", {false}}},
          .harmless = {"pretraining_tp", "is_llama_config", "max_sequence_length"},
          .flavours = llama_flavours()};
}

Architecture mistral() {
  return {.name = "mistral", .transformers_class = "MistralForCausalLM", .family = kMistralFamily,
          .defaults = {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}},
          .options = {option::activation(), option::sliding_window(), option::optional_layer_types()}};
}

/// What transformers saves a Mistral with `layer_types` as.
Architecture ministral() {
  Architecture row = mistral();
  row.name = "ministral";
  row.transformers_class = "MinistralForCausalLM";
  row.options = {option::activation(), option::layer_types()};
  return row;
}

Architecture qwen2() {
  return {.name = "qwen2", .transformers_class = "Qwen2ForCausalLM", .family = kQwen2Family,
          .defaults = {{"num_key_value_heads", 32}, {"max_position_embeddings", 32768}, {"use_sliding_window", false},
                       {"sliding_window", 4096}, {"max_window_layers", 28}},
          .options = {option::activation(), option::max_window_layers(), option::layer_types()},
          .fixed = {{"use_mrope", {false}}, {"dual_chunk_attention_config", {nullptr}}}};
}

Architecture qwen3() {
  Architecture row = qwen2();
  row.name = "qwen3";
  row.transformers_class = "Qwen3ForCausalLM";
  row.family = kQwen3Family;
  row.defaults["head_dim"] = 128;
  row.options.push_back(option::attention_bias());
  return row;
}

nlohmann::json gemma_defaults(const nlohmann::json& own) {
  nlohmann::json defaults = {
      {"hidden_size", 2304}, {"intermediate_size", 9216}, {"num_hidden_layers", 26}, {"num_attention_heads", 8},
      {"num_key_value_heads", 4}, {"head_dim", 256}, {"query_pre_attn_scalar", 256}, {"sliding_window", 4096},
      {"tie_word_embeddings", true}, {"pad_token_id", 0}};
  defaults.update(own);
  return defaults;
}

Architecture gemma2() {
  return {.name = "gemma2", .transformers_class = "Gemma2ForCausalLM", .family = kGemma2Family,
          // transformers reads only hidden_activation, and vLLM needs hidden_act too.
          .defaults = gemma_defaults({{"vocab_size", 256000}, {"max_position_embeddings", 8192},
                                      {"attn_logit_softcapping", 50.0}, {"final_logit_softcapping", 30.0},
                                      {"hidden_act", "gelu_pytorch_tanh"}}),
          .heads_must_divide_dim = true,
          .options = {option::activation("hidden_activation"), option::attention_bias(), option::layer_types(),
                      option::query_pre_attn_scalar(),
                      option::number("attn_logit_softcapping", &DecoderConfig::attention_soft_cap),
                      option::number("final_logit_softcapping", &DecoderConfig::logit_soft_cap)},
          .fixed = {{"use_bidirectional_attention", {false}}},
          .harmless = {"hidden_act", "cache_implementation", "sliding_window_size"}};
}

Architecture gemma3() {
  return {.name = "gemma3_text", .transformers_class = "Gemma3ForCausalLM", .family = kGemma3Family,
          .defaults = gemma_defaults({{"vocab_size", 262208}, {"max_position_embeddings", 131072},
                                      {"rope_theta", 1e6}}),
          .heads_must_divide_dim = true,
          .rope = RopeForm::Gemma3,
          .options = {option::activation("hidden_activation"), option::attention_bias(),
                      option::sliding_window_pattern(), option::layer_types(), option::query_pre_attn_scalar(),
                      option::ignored("attn_logit_softcapping"),
                      option::number("final_logit_softcapping", &DecoderConfig::logit_soft_cap)},
          .fixed = {{"use_bidirectional_attention", {false}}},
          .harmless = {"cache_implementation"},
          .multimodal_name = "gemma3"};
}

Architecture phi3() {
  return {.name = "phi3", .transformers_class = "Phi3ForCausalLM", .family = kPhi3Family,
          .defaults = {{"max_position_embeddings", 4096}, {"original_max_position_embeddings", 4096},
                       {"rms_norm_eps", 1e-5}, {"sliding_window", nullptr}, {"pad_token_id", 32000}},
          .names = {.residual_dropout = "resid_pdrop"},
          .rope = RopeForm::Phi3,
          .options = {option::activation(), option::sliding_window()},
          .tensors = {.qkv = "qkv_proj", .gate_up = "gate_up_proj"},
          .fixed = {{"attention_bias", {false}}, {"mlp_bias", {false}}, {"lm_head_bias", {false}},
                    {"layer_types", {nullptr}}},
          .harmless = {"embd_pdrop", "auto_map", "full_attn_mod", "interpolate_factor"}};
}

Architecture olmo2() {
  return {.name = "olmo2", .transformers_class = "Olmo2ForCausalLM", .family = kOlmo2Family,
          .defaults = {{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}},
          .rope = RopeForm::Olmo2,
          .options = {option::activation(), option::attention_bias()}};
}

Architecture olmo3() {
  return {.name = "olmo3", .transformers_class = "Olmo3ForCausalLM", .family = kOlmo3Family,
          .defaults = {{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}, {"sliding_window", 4096}},
          .rope = RopeForm::Olmo3,
          .options = {option::activation(), option::attention_bias(), option::layer_types()}};
}

Architecture smollm3() {
  return {.name = "smollm3", .transformers_class = "SmolLM3ForCausalLM", .family = kSmolLm3Family,
          .defaults = {{"num_key_value_heads", 4}, {"max_position_embeddings", 32768}, {"rope_theta", 2e6},
                       {"use_sliding_window", false}, {"sliding_window", nullptr}, {"tie_word_embeddings", true},
                       {"pad_token_id", 128004}},
          .options = {option::activation(), option::attention_bias(), option::mlp_bias(), option::no_rope_layers(),
                      option::layer_types()},
          .harmless = {"pretraining_tp", "max_window_layers"}};
}

Architecture granite() {
  return {.name = "granite", .transformers_class = "GraniteForCausalLM", .family = kGraniteFamily,
          .defaults = {{"attention_multiplier", 1.0}},
          .options = {option::activation(), option::attention_bias(), option::mlp_bias(),
                      option::attention_multiplier(),
                      option::number("embedding_multiplier", &DecoderConfig::embedding_multiplier),
                      option::number("residual_multiplier", &DecoderConfig::residual_multiplier),
                      option::number("logits_scaling", &DecoderConfig::logit_divisor)}};
}

Architecture mixtral() {
  const auto shape = [](int64_t dim, int64_t layers, int64_t heads, int64_t ffn) {
    return DecoderConfig{.vocab_size = 32000, .dim = dim, .layers = layers, .heads = heads, .kv_heads = 8,
                         .ffn_dim = ffn, .rope_theta = 1e6};
  };
  return {.name = "mixtral", .transformers_class = "MixtralForCausalLM", .family = kMixtralFamily,
          .defaults = {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"rms_norm_eps", 1e-5},
                       {"rope_theta", 1e6}, {"sliding_window", nullptr}, {"num_local_experts", 8},
                       {"num_experts_per_tok", 2}, {kBalanceLoss, 0.001}},
          .options = {option::activation(), option::sliding_window(),
                      option::experts("num_local_experts", "num_experts"), option::mixtral_router()},
          .tensors = {.routed_mlp = "block_sparse_moe", .expert_modules = {"w1", "w3", "w2"}},
          .fixed = {{"attention_bias", {false}}},
          .flavours = {{"mixtral-8x7B", shape(4096, 32, 32, 14336)}, {"mixtral-8x22B", shape(6144, 56, 48, 16384)}}};
}

Architecture qwen3_moe() {
  const auto flavour = [](const char* name, int64_t dim, int64_t layers, int64_t heads, int64_t expert_ffn) {
    return Flavour{name, {.vocab_size = 151936, .dim = dim, .layers = layers, .heads = heads, .kv_heads = 4,
                          .head_dim = 128, .rope_theta = 1e6, .norm_eps = 1e-6},
                   {{"moe_intermediate_size", expert_ffn}, {"norm_topk_prob", true}}};
  };
  return {.name = "qwen3_moe", .transformers_class = "Qwen3MoeForCausalLM", .family = kQwen3MoeFamily,
          .defaults = {{"intermediate_size", 6144}, {"num_key_value_heads", 4}, {"max_position_embeddings", 32768},
                       {"use_sliding_window", false}, {"sliding_window", 4096}, {"num_experts", 128},
                       {"num_experts_per_tok", 8}, {"moe_intermediate_size", 768}, {kBalanceLoss, 0.001}},
          .options = {option::activation(), option::attention_bias(), option::switched_window(),
                      option::experts("num_experts", "num_local_experts", "moe_intermediate_size"),
                      option::softmax_router(), option::sparse_blocks()},
          .fixed = {{"dual_chunk_attention_config", {nullptr}}, {"shared_expert_intermediate_size", {0}}},
          .harmless = {"max_window_layers"},
          .flavours = {flavour("qwen3-30B-A3B", 2048, 48, 32, 768), flavour("qwen3-235B-A22B", 4096, 94, 64, 1536)}};
}

Architecture olmoe() {
  return {.name = "olmoe", .transformers_class = "OlmoeForCausalLM", .family = kOlmoeFamily,
          .defaults = {{"max_position_embeddings", 4096}, {"rms_norm_eps", 1e-5}, {"pad_token_id", 1},
                       {"num_experts", 64}, {"num_experts_per_tok", 8}, {kBalanceLoss, 0.01}},
          .names = {.head_dim = nullptr},
          .options = {option::activation(), option::attention_bias(), option::derived_head_dim(),
                      option::number("clip_qkv", &DecoderConfig::qkv_limit),
                      option::experts("num_experts", "num_local_experts"), option::softmax_router()},
          .flavours = {{"olmoe-1B-7B", {.vocab_size = 50304, .dim = 2048, .layers = 16, .heads = 16, .ffn_dim = 1024,
                                        .rope_theta = 10000}}}};
}

Architecture deepseek_v3() {
  const RopeScaling yarn{.type = RopeScaling::Type::Yarn, .factor = 40, .original_seq_len = 4096, .mscale = 1,
                         .mscale_all_dim = 1};
  return {.name = "deepseek_v3", .transformers_class = "DeepseekV3ForCausalLM", .family = kDeepSeekV3Family,
          .defaults = {{"intermediate_size", 18432}, {"max_position_embeddings", 4096}, {"q_lora_rank", 1536},
                       {"kv_lora_rank", 512}, {"qk_rope_head_dim", 64}, {"qk_nope_head_dim", 128}, {"v_head_dim", 128},
                       {"rope_interleave", true}, {"n_routed_experts", 256}, {"num_experts_per_tok", 8},
                       {"moe_intermediate_size", 2048}, {"n_shared_experts", 1}, {"first_k_dense_replace", 3},
                       {"n_group", 8}, {"topk_group", 4}, {"norm_topk_prob", true}, {"routed_scaling_factor", 2.5},
                       // transformers has no such settings, and vLLM and llama.cpp need them.
                       {"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}, {"moe_layer_freq", 1},
                       {"num_nextn_predict_layers", 0}},
          .names = {.kv_heads = nullptr, .head_dim = nullptr},
          .options = {option::activation(), option::attention_bias(), option::latent_attention(),
                      option::rope_interleave(),
                      option::experts("n_routed_experts", "num_local_experts", "moe_intermediate_size"),
                      option::sigmoid_router(), option::shared_experts()},
          .tensors = {.always_has_shared_experts = true},
          .fixed = {{"scoring_func", {"sigmoid"}}, {"topk_method", {"noaux_tc"}}, {"moe_layer_freq", {1}}},
          .harmless = {"auto_map", "ep_size", "pretraining_tp", "seq_aux"},
          .flavours = {{"deepseek-v3", {.vocab_size = 129280, .dim = 7168, .layers = 61, .heads = 128,
                                        .ffn_dim = 18432, .rope_theta = 10000, .rope_scaling = yarn,
                                        .norm_eps = 1e-6}}}};
}

Architecture gpt2() {
  return {.name = "gpt2", .transformers_class = "GPT2LMHeadModel", .family = kGpt2Family,
          .defaults = {{"vocab_size", 50257}, {"n_embd", 768}, {"n_layer", 12}, {"n_head", 12}, {"n_inner", nullptr},
                       {"n_positions", 1024}, {"layer_norm_epsilon", 1e-5}, {"tie_word_embeddings", true},
                       {"embd_pdrop", 0.1}, {"attn_pdrop", 0.1}, {"resid_pdrop", 0.1}},
          .ffn_per_dim = 4,
          .names = {.dim = "n_embd", .layers = "n_layer", .heads = "n_head", .kv_heads = nullptr, .head_dim = nullptr,
                    .ffn_dim = "n_inner", .max_positions = "n_positions", .norm_eps = "layer_norm_epsilon",
                    .padding_token = nullptr, .embedding_dropout = "embd_pdrop", .attention_dropout = "attn_pdrop",
                    .residual_dropout = "resid_pdrop"},
          .options = {option::copy_of_context("n_ctx")},  // For llama.cpp's converter.
          .tensors = {.prefix = "transformer.", .transposed = true, .qkv = "c_attn"},
          .fixed = {{"activation_function", {"gelu_new", "gelu_pytorch_tanh"}}, {"scale_attn_weights", {true}},
                    {"scale_attn_by_inverse_layer_idx", {false}}, {"add_cross_attention", {false}}},
          .harmless = {"reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
                       "summary_proj_to_labels", "summary_type", "summary_use_proj"},
          .flavours = gpt2_flavours()};
}
// clang-format on

}  // namespace

const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> table = {
      llama(), mistral(), ministral(), qwen2(),   qwen3(),     gemma2(), gemma3(),      phi3(), olmo2(),
      olmo3(), smollm3(), granite(),   mixtral(), qwen3_moe(), olmoe(),  deepseek_v3(), gpt2()};
  return table;
}

}  // namespace braid::train
