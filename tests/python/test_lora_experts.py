"""LoRA on routed models, against PEFT."""

import json

import pytest
import torch
from conftest import losses, read_metrics
from families import SIZES, load, randomized
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from safetensors.torch import load_file
from test_families import loss_of
from test_lora import assert_same_logits, call  # noqa: F401
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Could not find a config file")

SHAPE = {key: value for key, value in SIZES.items() if key != "head_dim"} | {
    "num_hidden_layers": 2,
    "num_experts_per_tok": 2,
}
ROUTED = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 7, "mlp_only_layers": [0]},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 6,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 7,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 6,
        "q_lora_rank": 11,
        "kv_lora_rank": 9,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 5,
    },
}
EXPERT_PARALLEL = "--parallel.dp_shard 2 --parallel.ep 2"


def save_routed(family, folder):
    config = AutoConfig.for_model(family, **SHAPE | ROUTED[family])
    randomized(AutoModelForCausalLM.from_config(config, experts_implementation="eager")).save_pretrained(folder)


def exported_adapter(folder):
    """The adapter as PEFT loads it, which must have taken each of its tensors and missed none."""
    model = AutoPeftModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    exported, loaded = load_file(folder / "adapter_model.safetensors"), get_peft_model_state_dict(model)
    assert exported.keys() == loaded.keys()
    assert all(torch.equal(value, loaded[name]) and value.any() for name, value in exported.items())
    return model


def load_eager(folder):
    model = load(folder)
    model.set_experts_implementation("eager")
    return model


@pytest.mark.parametrize(
    ("family", "options", "adapted"),
    [
        ("mixtral", f"{EXPERT_PARALLEL} --parallel.tp 2", 2 * 6),
        ("deepseek_v3", f"{EXPERT_PARALLEL} --parallel.tp 2", 2 * 8 + 2),
        ("qwen3_moe", "--lora.targets up_proj", 2),
        ("olmoe", "--lora.targets layers.0.mlp.experts.gate_up_proj,layers.1.mlp.experts.down_proj,v_proj", 4),
    ],
)
def test_both_exports_have_the_runs_loss(call, tmp_path, family, options, adapted):  # noqa: F811
    save_routed(family, tmp_path / "model")
    call(f"train lora.toml {options} --training.steps 2")
    assert call("export run adapter --adapter") + call("export run merged") == ""
    call(f"train lora.toml {options} --training.steps 3")
    first, _, last = losses(read_metrics(tmp_path / "run"))
    assert last < first - 0.01

    model = exported_adapter(tmp_path / "adapter")
    assert len(get_peft_model_state_dict(model)) == 2 * adapted
    assert loss_of(model).item() == pytest.approx(last, rel=2e-6)
    assert_same_logits(load_eager(tmp_path / "merged"), model)


def test_dropout_is_the_same_in_every_layout_and_is_left_out_for_peft(call, tmp_path):  # noqa: F811
    save_routed("mixtral", tmp_path / "model")
    job = "train lora.toml --lora.targets w1,w2,w3 --training.steps 3"
    call(f"{job} --job.output plain")
    call(f"{job} --lora.dropout 0.3 --job.output alone")
    call(f"{job} --lora.dropout 0.3 {EXPERT_PARALLEL} --parallel.tp 2 --training.microbatch 1")
    plain, alone, parallel = (losses(read_metrics(tmp_path / run)) for run in ("plain", "alone", "run"))
    assert parallel == pytest.approx(alone, rel=1e-5)
    assert plain != pytest.approx(alone, rel=1e-4)

    assert "lora_dropout = 0" in call("export run adapter --adapter")
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["target_modules"] == []
    exported_adapter(tmp_path / "adapter")
    assert "gate_proj, up_proj" in call("train lora.toml --lora.targets gate --job.output other", status=2)
