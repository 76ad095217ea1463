"""Tiny random models of every family, with awkward sizes, and with their settings away from their defaults."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY, SEQ_LEN = 103, 37
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "max_position_embeddings": 96,
    "rms_norm_eps": 3e-3,
    "pad_token_id": 5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING, FULL = "sliding_attention", "full_attention"
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"attention_bias": True, "query_pre_attn_scalar": 7, "sliding_window": 11, "tie_word_embeddings": False}
DEFAULT = {"rope_type": "default", "rope_theta": 70.0}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.5}
YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0, "original_max_position_embeddings": 24}
PHI = {"head_dim": 8, "hidden_size": 48, "sliding_window": 19}


def longrope(original, pairs):
    factors = {"short_factor": [1.1, 1.3, 1.7, 1.9, 2.0][:pairs], "long_factor": [1.5, 2.5, 4.0, 7.0, 9.0][:pairs]}
    return {"rope_type": "longrope", "rope_theta": 200.0, "original_max_position_embeddings": original, **factors}


# Each case is named `model_type` or `model_type-variant`.
CASES = {
    "llama": {**BIASES, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "rope_parameters": LINEAR},
    "llama-longrope": {"rope_parameters": longrope(24, 5) | {"factor": 7.0}},
    "mistral": {"sliding_window": 9, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.3}},
    "ministral": {"sliding_window": 9, "layer_types": [FULL, SLIDING, FULL, SLIDING]},
    "qwen2": {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1, "rope_parameters": YARN},
    "qwen3": {
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "layer_types": [SLIDING, FULL, FULL, SLIDING],
        "rope_parameters": YARN | {"beta_fast": 3.0, "beta_slow": 0.5, "attention_factor": 1.3, "truncate": False},
    },
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5, "rope_parameters": DEFAULT},
    "gemma3_text": {
        **GEMMA,
        "sliding_window_pattern": 3,
        "final_logit_softcapping": 2.5,
        "rope_parameters": {FULL: LINEAR, SLIDING: DEFAULT},
    },
    "phi3": {
        **PHI,
        "original_max_position_embeddings": 24,
        "rope_parameters": longrope(24, 3) | {"partial_rotary_factor": 0.75},
    },
    "phi3-short": {**PHI, "original_max_position_embeddings": SEQ_LEN, "rope_parameters": longrope(SEQ_LEN, 4)},
    "olmo2": {"attention_bias": True, "num_key_value_heads": 1, "rope_parameters": LINEAR},
    "olmo3": {"sliding_window": 13, "layer_types": [FULL, SLIDING, SLIDING, FULL], "rope_parameters": DEFAULT},
    "smollm3": {**BIASES, "no_rope_layers": [1, 0, 1, 0], "use_sliding_window": True, "sliding_window": 6},
    "granite": {
        **BIASES,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.7,
    },
}
FAMILIES = [case for case in CASES if "-" not in case]

# The families with experts. Their balance loss is 0, because transformers pools it over all layers and sequences.
ROUTED = {"num_hidden_layers": 3, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
QWEN3_MOE = {**ROUTED, "num_experts": 5, "moe_intermediate_size": 11}
OLMOE = {**ROUTED, "num_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 13, "head_dim": 6}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "q_lora_rank": 14,
    "kv_lora_rank": 9,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 6,
    "head_dim": 6,
    "v_head_dim": 7,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 11,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
MIXTURES = {
    "mixtral": {**ROUTED, "num_local_experts": 5, "intermediate_size": 13, "sliding_window": 9},
    "qwen3_moe": {
        **QWEN3_MOE,
        "attention_bias": True,
        "norm_topk_prob": True,
        "use_sliding_window": True,
        "sliding_window": 7,
        "mlp_only_layers": [1],
        "rope_parameters": YARN,
    },
    "qwen3_moe-sparse": {**QWEN3_MOE, "decoder_sparse_step": 2, "hidden_act": "gelu_pytorch_tanh"},
    "olmoe": {**OLMOE, "clip_qkv": 0.9, "attention_bias": True, "tie_word_embeddings": True},
    "deepseek_v3": {
        **DEEPSEEK,
        "attention_bias": True,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "deepseek_v3-lite": {
        **DEEPSEEK,
        "q_lora_rank": None,
        "rope_interleave": False,
        "v_head_dim": 13,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "n_shared_experts": 0,
        "first_k_dense_replace": 0,
    },
}
ROUTED_FAMILIES = [case for case in MIXTURES if "-" not in case]


def randomized(model):
    """Gives biases and norms, which start as constants, random values too."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 0.2 * noise + (parameter.data if parameter.dim() == 1 else 0)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.rand(buffer.shape, generator=generator))
    return model


def save_case(case, folder, fused_experts=False, **settings):
    torch.set_num_threads(1)
    config = AutoConfig.for_model(case.partition("-")[0], **deepcopy(SIZES | (CASES | MIXTURES)[case] | settings))
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(folder, save_original_format=not fused_experts)


def load(folder):
    """Only the eager attention has Gemma 2's soft cap, and only the eager experts take any width."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **eager, output_loading_info=True)
    assert not any(report.values()), report
    return model
