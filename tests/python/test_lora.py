"""LoRA against PEFT, and how a run finds its base model again."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, losses, read_metrics
from families import FAMILIES, VOCABULARY, load, randomized, save_case
from hub_setup import ENTRY, NAME
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from test_families import ALL_AXES, JOB, TOKENS, logits, loss_of
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

pytest_plugins = ["hub_setup"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Could not find a config file")

# The one batch is trained on again in each step, at a constant rate.
LORA_JOB = JOB.replace("lr = 0,", "lr = 0.02,") + "lora = {rank = 3, alpha = 5}\n"


@pytest.fixture
def call(braid, tmp_path):
    """call(command) returns what the command prints on standard error."""
    np.save(tmp_path / "tokens.npy", TOKENS)
    (tmp_path / "lora.toml").write_text(LORA_JOB)
    return lambda command, status=0: braid(*command.split(), status=status, cwd=tmp_path).stderr


def save_family(family, folder):
    if family != "gpt2":
        return save_case(family, folder)
    config = GPT2Config(vocab_size=VOCABULARY, n_embd=30, n_layer=3, n_head=5, n_positions=40)
    config.update(
        dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0) | {"bos_token_id": 1, "eos_token_id": 2}
    )
    return randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)


def saved_tensors(checkpoint):
    """The tensors of a checkpoint that one rank has saved."""
    return {name: value for file in checkpoint.glob("*.safetensors") for name, value in load_file(file).items()}


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(logits(ours), logits(theirs), rtol=0, atol=5e-5)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_every_family_has_pefts_loss_and_gradients_and_both_exports_load(call, tmp_path, family):
    save_family(family, tmp_path / "model")
    assert call(f"train lora.toml {ALL_AXES}") == ""
    assert call("export run adapter --adapter") + call("export run merged") == ""
    call("train lora.toml --training.steps 2")

    base = load(tmp_path / "model")
    assert loss_of(base).item() == pytest.approx(read_metrics(tmp_path / "run")[0]["loss"], rel=2e-6)
    everywhere = LoraConfig(r=3, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    expected = get_peft_model_state_dict(get_peft_model(load(tmp_path / "model"), everywhere))
    exported = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert {name: value.shape for name, value in exported.items()} == {n: v.shape for n, v in expected.items()}

    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert_same_logits(load(tmp_path / "merged"), model)
    loss = loss_of(model)
    loss.backward()
    first, second = losses(read_metrics(tmp_path / "run"))
    assert second < first - 0.01
    assert loss.item() == pytest.approx(second, rel=2e-6)

    # With beta1 = 0, AdamW's first moment is the last gradient.
    saved = saved_tensors(tmp_path / "run" / "checkpoints" / "step-2")
    assert all("lora_" in name for name in saved if not name.startswith("trainer."))
    ours = {name[len("optimizer.") : -len(".exp_avg")]: v for name, v in saved.items() if name.endswith(".exp_avg")}
    qkv = ["q_proj", "k_proj", "v_proj"]
    fused = {"qkv_proj": qkv, "c_attn": qkv, "gate_up_proj": ["gate_proj", "up_proj"]}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        *path, module, matrix, _, _ = name.split(".")[3:]
        parts = fused.get(module, [module])[: 1 if matrix == "lora_A" else None]
        gradient = torch.cat([ours.pop(".".join([*path, part, matrix, "weight"])) for part in parts])
        assert (gradient - parameter.grad).norm() < 5e-5 * parameter.grad.norm(), name
    assert not ours


@pytest.mark.parametrize(
    ("family", "targets"),
    [("mistral", "v_proj,layers.1.mlp.down_proj,lm_head"), ("phi3", "qkv_proj"), ("gpt2", "attn.c_proj,c_attn")],
)
def test_targets_mean_what_they_mean_in_peft(call, tmp_path, family, targets):
    save_family(family, tmp_path / "model")
    call(f"train lora.toml --lora.targets {targets} --lora.dropout 0.1 --parallel.tp 2")
    call("export run adapter --adapter")
    call("export run merged")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    exported = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert set(exported) == set(get_peft_model_state_dict(model, save_embedding_layers=False))
    assert model.peft_config["default"].lora_dropout == 0.1
    assert_same_logits(load(tmp_path / "merged"), model)


def test_mistakes_are_refused_by_name(call, tmp_path):
    save_family("llama", tmp_path / "model")
    (tmp_path / "full.toml").write_text(JOB)
    message = call("train lora.toml --lora.targets q_proj,qkv_proj", status=2)
    assert all(word in message for word in ("lora.targets", "'qkv_proj'", "gate_proj, up_proj"))
    assert "tied" in call("train lora.toml --lora.targets lm_head", status=2)
    for key in ("lora.alpha 4", "lora.targets q_proj", "lora.dropout 0.1"):
        assert f"{key.split()[0]} is set, but lora.rank is 0" in call(f"train full.toml --{key}", status=2)

    call("train full.toml --job.output full")
    assert "remove --adapter" in call("export full out --adapter", status=2)
    assert not (tmp_path / "out").exists()
    call("train lora.toml")
    again = "--training.steps 2 --job.allow_changes true"
    assert "lora.rank = 0" in call(f"train lora.toml --job.output full {again}", status=2)
    assert "lora.rank = 3" in call(f"train full.toml {again}", status=2)
    assert "lora.targets" in call(f"train lora.toml --lora.targets q_proj {again}", status=2)


def test_a_base_that_has_moved_or_changed_is_noticed_and_can_be_named(call, tmp_path):
    save_family("llama", tmp_path / "model")
    call("train lora.toml --training.steps 4 --job.output whole")
    call("train lora.toml --training.steps 2")
    call("export run before")
    (tmp_path / "model").rename(tmp_path / "moved")
    uses = ["export run out", "export run out --adapter", "train lora.toml --model.path run --job.output next"]
    for command in uses:
        message = call(command, status=2)
        assert f"'{tmp_path / 'model'}' does not exist" in message
        assert "ln -sfn" in message

    changed = load(tmp_path / "moved")
    changed.model.layers[2].mlp.up_proj.weight.data[3, 4] += 1e-3
    changed.save_pretrained(tmp_path / "model")
    for command in uses:
        assert "has other weights" in call(command, status=2)
    assert "other first weights" in call("train lora.toml --training.steps 3", status=2)
    assert not (tmp_path / "out").exists()

    (tmp_path / "run" / "base-model").symlink_to(tmp_path / "moved")
    call("export run after")
    assert_same_logits(load(tmp_path / "after"), load(tmp_path / "before"))
    call("train lora.toml --training.steps 3 --model.path run --parallel.pp 2")
    (tmp_path / "run" / "base-model").unlink()
    call("train lora.toml --training.steps 4 --model.path moved")
    assert losses(read_metrics(tmp_path / "run")) == pytest.approx(losses(read_metrics(tmp_path / "whole")), rel=1e-5)

    (tmp_path / "project").mkdir()
    for name in ("run", "moved"):
        (tmp_path / name).rename(tmp_path / "project" / name)
    call("export project/run together --adapter")
    config = json.loads((tmp_path / "together" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "project" / "moved")


@pytest.mark.parametrize("start", ["a full run", "a LoRA run", "the seed", "more tokens", "another RoPE"])
def test_a_run_outlives_a_base_that_is_no_published_model(call, tmp_path, start):
    save_family("qwen3", tmp_path / "model")
    changes = {"more tokens": f"--model.vocabulary {VOCABULARY + 4}", "another RoPE": "--model.rope_theta 20"}
    options = changes.get(start)
    if start == "the seed":
        (tmp_path / "lora.toml").write_text(LORA_JOB.replace('model.path = "model"', 'model.config = "model"'))
        options = "--job.seed 7"
    elif options is None:
        (tmp_path / "first.toml").write_text(LORA_JOB if start == "a LoRA run" else JOB)
        call("train first.toml --job.output first --training.steps 2")
        options = "--model.path first"
    call(f"train lora.toml {options} --training.steps 3 --job.output whole")
    call(f"train lora.toml {options} --training.steps 2 --parallel.dp_shard 2")
    if start not in changes:
        for folder in ("first", "model"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)

    call("export run merged")
    call("export run adapter --adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    assert_same_logits(load(tmp_path / "merged"), model)
    (tmp_path / "lora.toml").write_text(LORA_JOB)
    resume = f"train lora.toml --model.path run --training.steps 3 --job.seed {7 * (start == 'the seed')}"
    if start == "the seed":
        assert "job.seed = 7" in call(f"{resume[:-1]}8 --job.allow_changes true", status=2)
    call(resume)
    found = losses(read_metrics(tmp_path / "run"))
    assert found == pytest.approx(losses(read_metrics(tmp_path / "whole")), rel=1e-5)
    assert loss_of(model).item() == pytest.approx(found[2], rel=1e-5)


def test_a_base_by_name_is_fetched_again_at_its_commit(run, hub, sharded, cache, braid, tmp_path):
    job = "train job.toml --lora.rank 2 --optimizer.lr 0.05"
    run(f"{job} --training.steps 4 --job.output whole")
    run(f"{job}")
    commit = hub.refs["main"]
    hub.publish(sharded)
    shutil.rmtree(cache)
    run(f"{job} --training.steps 4 --parallel.pp 2")
    assert losses(read_metrics(tmp_path / "run")) == pytest.approx(losses(read_metrics(tmp_path / "whole")), rel=1e-5)

    run("export run adapter --adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "adapter").chat_template) == 2

    run("export run merged")
    texts = [
        braid("generate", source, "--prompt=abc", "--temperature=0", "--tokens=20", status=0, cwd=tmp_path).stdout
        for source in ("run", "merged", cache / ENTRY / "snapshots" / commit)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_the_planner_counts_no_state_for_frozen_weights(braid, tmp_path):
    def memory(*options):
        fixed = ["--parallel.auto=1", "--training.recompute=full", "--training.microbatch=1", "--plan.memory=900G"]
        hardware = f"--plan.hardware={ROOT}/configs/hardware/h100.toml"
        (tmp_path / "job.toml").write_text("model = {dim = 4096, layers = 32, heads = 32}\ntraining.seq_len = 64")
        plans = braid("plan", tmp_path / "job.toml", "--json", hardware, *fixed, *options, status=0).stdout
        return json.loads(plans)[0]["peak_memory_mb"] * 2**20

    parameters = 32 * 13 * 4096**2
    assert memory() - memory("--lora.rank=8") == pytest.approx((18 - 2) * parameters, rel=0.01)
