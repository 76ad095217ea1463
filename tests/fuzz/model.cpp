// A Hugging Face folder's config.json and generation_config.json.

#include "hub/model.h"

#include "hub/end_tokens.h"
#include "hub/model_description.h"
#include "support/json.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

namespace braid::fuzz {
namespace {

std::string model_seed(std::string_view type, std::string_view settings) {
  return join_parts({{"config.json", fmt::format(R"({{"model_type": "{}", "vocab_size": 300, "hidden_size": 16,
"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32, {}}})",
                                                 type, settings)}});
}

}  // namespace

void parse_model(std::string_view input) {
  static const Tokenizer tokenizer(
      TokenizerFiles{{kTokenizerFile, R"({"added_tokens": [{"id": 1, "content": "</s>"}],
                            "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}})"},
                     {"tokenizer_config.json", R"({"bos_token": "</s>", "eos_token": "</s>"})"}});
  Parts parts = split_parts(input);
  nlohmann::json settings = detail::parse_json_object(parts["config.json"], "config.json");
  if (parts.contains("saved")) settings = train::without_ignored_settings(settings);
  train::Model model = train::model_from_settings(settings, "config.json", {});
  if (const auto generation = parts.extract(train::kGenerationFile))
    model.settings[train::kGenerationSettings] = detail::parse_json_object(generation.mapped(), generation.key());
  train::name_end_token(model, tokenizer);
}

Seeds model_seeds() {
  const std::string experts = R"("num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": true, )";
  return {
      model_seed("llama", R"("rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
"high_freq_factor": 4, "original_max_position_embeddings": 64}, "attention_bias": true, "eos_token_id": [1, 2])") +
          join_parts({{"saved", ""}, {train::kGenerationFile, R"({"eos_token_id": 2, "temperature": 0.5})"}}),
      model_seed("mistral", R"("sliding_window": 8, "head_dim": 4, "attention_dropout": 0.1, "pad_token_id": -1)"),
      model_seed("qwen2", R"("use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1,
"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 32, "rope_theta": 1e4, "truncate": false})"),
      model_seed("gemma2", R"("query_pre_attn_scalar": 4, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
"layer_types": ["sliding_attention", "full_attention"])"),
      model_seed("gemma3", R"("text_config": {"num_hidden_layers": 2, "sliding_window_pattern": 2,
"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8}, "sliding_attention": {"rope_theta": 9}}})"),
      model_seed("phi3", R"("partial_rotary_factor": 0.5, "pad_token_id": 0, "original_max_position_embeddings": 8,
"rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [2, 3]})"),
      model_seed("olmo3", R"("rope_theta": 5e5, "max_position_embeddings": 64, "rms_norm_eps": 1e-5)"),
      model_seed("smollm3", R"("no_rope_layers": [1, 0], "no_rope_layer_interval": 2, "pad_token_id": null)"),
      model_seed("granite", R"("attention_multiplier": 0.5, "embedding_multiplier": 2, "logits_scaling": 4)"),
      model_seed("mixtral", R"("num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01)"),
      model_seed("olmoe", R"("num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 8)"),
      model_seed("qwen3_moe", experts + R"("num_experts": 4, "decoder_sparse_step": 1, "mlp_only_layers": [0],
"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]})"),
      model_seed("deepseek_v3", experts + R"("n_routed_experts": 4, "n_shared_experts": 1, "n_group": 2,
"topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4,
"qk_nope_head_dim": 4, "v_head_dim": 4, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1,
"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 1})"),
      model_seed("gpt2", R"("n_positions": 64, "n_inner": null, "activation_function": "gelu_new", "embd_pdrop": 0)")};
}

}  // namespace braid::fuzz
