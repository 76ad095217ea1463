"""The families with experts against transformers, and the forms in which their folders come."""

import json

import pytest
import torch
from conftest import losses, read_metrics
from families import MIXTURES, ROUTED_FAMILIES, VOCABULARY, load, save_case
from safetensors.torch import load_file, save_file
from test_families import ALL_AXES, JOB, assert_has_gradients_of, edit, first_loss, logits, loss_of
from test_families import run as run
from transformers import AutoConfig

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Initializing zero-element")
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [4, 8]}
SMALL = f"--model.dim 24 --model.layers 3 --model.heads 3 --model.vocabulary {VOCABULARY}"


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def replace_tensors(folder, tensors):
    """Makes a new file, because the old one may be mapped into memory."""
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def from_scratch(folder):
    (folder / "job.toml").write_text(JOB.replace('model.path = "model"', ""))


def fixed_bias(case):
    """transformers never updates a router's bias."""
    return "--model.bias_update_rate 0" if case.startswith("deepseek") else ""


@pytest.mark.parametrize(
    ("case", "fused", "layout"),
    [
        ("mixtral", False, "--parallel.dp_shard 2 --parallel.ep 2"),
        ("mixtral", True, "--parallel.tp 2"),
        ("qwen3_moe", True, "--parallel.dp_shard 2 --parallel.ep 2 --parallel.tp 2"),
        ("qwen3_moe-sparse", False, ""),
        ("olmoe", False, "--parallel.pp 2 --parallel.tp 2"),
        ("deepseek_v3", False, f"{ALL_AXES} --parallel.ep 2"),
        ("deepseek_v3-lite", True, "--parallel.cp 3 --parallel.ep 3"),
    ],
)
def test_a_folder_has_transformers_gradients_and_exports_back(run, tmp_path, case, fused, layout):
    save_case(case, tmp_path / "model", fused_experts=fused)
    assert any(name.endswith("gate_up_proj") for name in tensors_of(tmp_path / "model")) == fused
    assert run(f"train job.toml {layout} {fixed_bias(case)}") == ""
    model = load(tmp_path / "model")
    assert_has_gradients_of(model, tmp_path)
    assert run("export run out") == ""
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), rtol=0, atol=1e-6)
    save_case(case, tmp_path / "unfused")
    torch.testing.assert_close(tensors_of(tmp_path / "out"), tensors_of(tmp_path / "unfused"), rtol=0, atol=0)


@pytest.mark.parametrize("family", ROUTED_FAMILIES)
def test_training_follows_transformers_and_goes_on_from_the_checkpoint(run, tmp_path, family):
    save_case(family, tmp_path / "model")
    job = f"train job.toml --optimizer.lr 0.003 --optimizer.beta1 0.9 --optimizer.weight_decay 0 {fixed_bias(family)}"
    run(f"{job} --training.steps 3")
    model = load(tmp_path / "model")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, betas=(0.9, 0.95), weight_decay=0)
    expected = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    run(f"{job} --model.path run --job.output next --parallel.dp_shard 2 --parallel.ep 2")
    assert losses(read_metrics(tmp_path / "run") + read_metrics(tmp_path / "next")) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("mixtral", "--model.ffn 10", {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 10}),
        (
            "qwen3_moe",
            "--model.experts 5 --model.active_experts 3 --model.dense_layers 1 --model.sliding_window 9",
            {"num_experts": 5, "moe_intermediate_size": 24, "mlp_only_layers": [0], "sliding_window": 9},
        ),
        (
            "olmoe",
            "--model.expert_ffn 7 --model.balance_loss 0.5",
            {"intermediate_size": 7, "router_aux_loss_coef": 0.5},
        ),
        (
            "deepseek_v3",
            "--model.rope_scaling yarn",
            {"q_lora_rank": None, "kv_lora_rank": 6, "qk_rope_head_dim": 4, "v_head_dim": 8, "n_shared_experts": 1},
        ),
        (
            "deepseek_v3",
            "--model.query_rank 5 --model.kv_rank 3 --model.head_dim 9 --model.rope_dim 6 --model.value_dim 4 "
            "--model.expert_groups 4 --model.active_groups 3 --model.shared_experts 2 --model.dense_layers 2",
            {"q_lora_rank": 5, "qk_nope_head_dim": 3, "v_head_dim": 4, "topk_group": 3, "first_k_dense_replace": 2},
        ),
    ],
)
def test_a_model_from_keys_is_trained_exported_and_resumed(run, tmp_path, family, keys, expected):
    from_scratch(tmp_path)
    job = f"train job.toml --model.architecture {family} {SMALL} {keys}"
    assert run(job) == ""
    run("export run out")
    run(f"{job} --training.steps 2")
    exported = load(tmp_path / "out")
    assert {name: getattr(exported.config, name) for name in expected} == expected
    # The learning rate is 0, so the second step differs from the first only by the update of a router's bias.
    assert loss_of(exported).item() == pytest.approx(read_metrics(tmp_path / "run")[1]["loss"], rel=2e-6)


def quantized(tensors):
    """Returns the tensors with the projections in FP8, as DeepSeek has them, and the values that those stand for."""
    stored, values = dict(tensors), dict(tensors)
    rows, columns = FP8["weight_block_size"]
    for name, weight in tensors.items():
        if "_proj" not in name or weight.dim() == 1:
            continue
        height, width = weight.shape[-2:]
        scales = (1 + torch.rand(*weight.shape[:-2], -(-height // rows), -(-width // columns))) / 300
        each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
        stored[name], stored[name + "_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
        values[name] = stored[name].float() * each
    return stored, values


@pytest.mark.parametrize("fused", [False, True])
def test_a_folder_as_deepseek_releases_it_is_dequantised_without_its_last_layer(run, tmp_path, fused):
    save_case("deepseek_v3", tmp_path / "model", fused_experts=fused)
    torch.manual_seed(0)
    stored, values = quantized(tensors_of(tmp_path / "model"))
    replace_tensors(tmp_path / "model", values)
    model = load(tmp_path / "model")
    prediction = {name.replace("layers.2.", "layers.3."): stored[name].clone() for name in stored if "layers.2" in name}
    prediction["model.layers.3.shared_head.head.weight"] = stored["lm_head.weight"].clone()
    replace_tensors(tmp_path / "model", stored | prediction)
    edit(
        tmp_path / "model",
        quantization_config=FP8,
        num_nextn_predict_layers=1,
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        ep_size=1,
        moe_layer_freq=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )
    layout = "--parallel.dp_shard 2 --parallel.tp 2" if fused else "--parallel.dp_shard 3"
    fp8, prediction = run(f"train job.toml {layout} --model.bias_update_rate 0").splitlines()
    assert "FP8" in fp8
    assert "multi-token prediction" in prediction
    assert_has_gradients_of(model, tmp_path)
    for source in ("model", "run"):
        run(f"export {source} {source}-out")
        settings = settings_of(tmp_path / f"{source}-out")
        assert settings.keys().isdisjoint({"quantization_config", "auto_map"})
        assert settings["num_nextn_predict_layers"] == 0
        torch.testing.assert_close(load(tmp_path / f"{source}-out").state_dict(), model.state_dict(), rtol=0, atol=0)

    scales = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    edit(tmp_path / "model", quantization_config=FP8 | {"weight_block_size": [128, 128]})
    assert "a weight_block_size of [128, 128] calls for" in run("export model bad", status=2)
    edit(tmp_path / "model", quantization_config=None)
    assert "has no quantization_config" in run("export model bad", status=2)
    edit(tmp_path / "model", quantization_config=FP8)
    replace_tensors(tmp_path / "model", {name: stored[name] for name in stored.keys() - {scales}})
    assert f"lacks the tensor '{scales}'" in run("export model bad", status=2)


def test_a_routers_bias_stays_in_float32_and_tells_models_apart(run, tmp_path):
    save_case("deepseek_v3", tmp_path / "model")
    tensors = tensors_of(tmp_path / "model")
    run("train job.toml --training.dtype bfloat16 --model.bias_update_rate 0")
    run("export run out --dtype bfloat16")
    exported = tensors_of(tmp_path / "out")
    assert exported["lm_head.weight"].dtype == torch.bfloat16
    torch.testing.assert_close(exported[BIAS], tensors[BIAS], rtol=0, atol=0)
    replace_tensors(tmp_path / "model", tensors | {BIAS: tensors[BIAS] + 1e-3})
    assert "other first weights" in run("train job.toml --training.steps 2 --model.bias_update_rate 0", status=2)


def test_a_deepseek_whose_layers_are_all_dense_has_no_experts(run, tmp_path):
    save_case("deepseek_v3", tmp_path / "model", first_k_dense_replace=3)
    assert run("train job.toml") == ""
    run("export run out")
    for folder in ("model", "out"):
        assert loss_of(load(tmp_path / folder)).item() == first_loss(tmp_path)
    assert "no layer of this model has experts" in run("train job.toml --model.balance_loss 0.1", status=2)


@pytest.mark.parametrize("family", ROUTED_FAMILIES)
def test_a_config_json_that_leaves_settings_out_has_transformers_defaults(run, tmp_path, family):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 4, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"moe_intermediate_size": 2} if "moe_intermediate_size" in MIXTURES[family] else {}
    sizes |= {"num_key_value_heads": 8} if family == "deepseek_v3" else {}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": family}))
    run("train job.toml --model.config config.json --training.seq_len 4")
    run("export run out")
    expected, exported = (AutoConfig.from_pretrained(folder).to_dict() for folder in (tmp_path, tmp_path / "out"))
    for name in ("architectures", "dtype", "_name_or_path"):
        del expected[name]
    if family == "mixtral":
        expected["head_dim"] = 2
    assert {name: exported[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, but the model has only 5 experts"),
        ("mixtral", {"num_local_experts": 4}, "block_sparse_moe.gate.weight' in"),
        ("mixtral", {"router_aux_loss_coef": -1}, "router_aux_loss_coef must be a number of at least 0"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, 'quantization_config.quant_method must be "fp8"'),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"mlp_only_layers": []}, "lacks the tensor 'layers.1.mlp.gate.weight'"),
        ("olmoe", {"head_dim": 8}, "head_dim must be 6"),
        ("deepseek_v3", {"n_group": 5}, "n_group must divide the 12 experts"),
        ("deepseek_v3", {"n_group": None}, "The file does not set n_group, which therefore has transformers' default"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group = 1 leaves a token only 3 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func must be "sigmoid"'),
        ("deepseek_v3", {"qk_rope_head_dim": 5}, "qk_rope_head_dim must be even"),
        ("deepseek_v3", {"n_shared_experts": 0}, "shared_experts.down_proj.weight', for which its config.json has no"),
    ],
)
def test_a_config_json_that_cannot_be_followed_is_refused_by_name(run, tmp_path, case, changes, words):
    save_case(case, tmp_path / "model")
    edit(tmp_path / "model", **changes)
    (line,) = run("train job.toml", status=2).splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("llama", "--model.experts 4", "model.experts is for mixtral, qwen3_moe, olmoe, deepseek_v3"),
        ("llama", "--model.balance_loss 0.1", "model.balance_loss is for mixtral"),
        ("mixtral", "--model.dense_layers 1", "model.dense_layers is for qwen3_moe, deepseek_v3"),
        ("mixtral", "--model.bias_update_rate 0.1", "model.bias_update_rate is for deepseek_v3"),
        ("mixtral", "--model.active_experts 9", "model.active_experts is 9, but the model has only 8"),
        ("mixtral", "--model.flavour deepseek-v3", "model.flavour deepseek-v3 is no mixtral"),
        ("olmoe", "--model.head_dim 4", "model.head_dim is for"),
        ("deepseek_v3", "--model.kv_heads 1", "model.kv_heads is for"),
        ("deepseek_v3", "--model.dense_layers 3", "leaves none of the 3 layers"),
        ("deepseek_v3", "--model.expert_groups 8", "model.expert_groups must divide the 8 experts"),
        ("deepseek_v3", "--model.rope_dim 14", "at most model.head_dim = 12"),
        ("deepseek_v3", "--model.rope_dim 12", "model.value_dim defaults to model.head_dim - model.rope_dim"),
        ("mixtral", "--model.num_experts_per_tok 1", "did you mean 'model.active_experts'"),
    ],
)
def test_a_key_that_does_not_suit_the_family_is_refused(run, tmp_path, family, keys, words):
    from_scratch(tmp_path)
    (line,) = run(f"train job.toml --model.architecture {family} {SMALL} {keys}", status=2).splitlines()
    assert words in line


def test_an_unused_width_is_said_to_be_so_and_a_resumed_run_keeps_its_experts(run, tmp_path):
    from_scratch(tmp_path)
    job = f"train job.toml --model.architecture qwen3_moe {SMALL} --model.ffn 20 --model.expert_ffn 6"
    assert "model.ffn has no effect" in run(job)
    assert "num_experts 8, not 4" in run(f"{job} --model.experts 4 --job.allow_changes true", status=2)
    refusal = run(f"{job} --model.active_experts 1 --model.balance_loss 0.25", status=2)
    assert "num_experts_per_tok from 2 to 1" in refusal
    assert "model.balance_loss from 0.001 to 0.25" in refusal
