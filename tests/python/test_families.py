"""Every family against transformers: from a checkpoint and from scratch, in training and in an export."""

import json
import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from conftest import ROOT, read_metrics
from families import (
    CASES,
    FAMILIES,
    FULL,
    LINEAR,
    MIXTURES,
    SEQ_LEN,
    SIZES,
    SLIDING,
    VOCABULARY,
    YARN,
    load,
    randomized,
    save_case,
)
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

BATCH = 5
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=BATCH * SEQ_LEN + 1)
ROWS = torch.from_numpy(TOKENS).unfold(0, SEQ_LEN + 1, SEQ_LEN)
# With these settings, AdamW's first moment after one step is the gradient, and the weights stay as they were.
JOB = f"""
job.output = "run"
model.path = "model"
data = {{path = "tokens.npy", shuffle = false}}
training = {{steps = 1, seq_len = {SEQ_LEN}, global_batch = {BATCH}, microbatch = 2, max_norm = 0}}
optimizer = {{lr = 0, beta1 = 0}}
parallel.timeout = 60
"""
ALL_AXES = "--parallel.pp 2 --parallel.dp_shard 2 --parallel.tp 2"
TRANSFORMERS_4 = Path(sys.prefix) / "transformers4"


@pytest.fixture
def run(braid, tmp_path):
    """run(command) returns what the command prints on standard error."""
    np.save(tmp_path / "tokens.npy", TOKENS)
    (tmp_path / "job.toml").write_text(JOB)
    return lambda command, status=0: braid(*command.split(), status=status, cwd=tmp_path).stderr


def edit(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def logits(model):
    return model(ROWS[:, :-1]).logits


def loss_of(model):
    return torch.nn.functional.cross_entropy(logits(model).flatten(0, 1), ROWS[:, 1:].flatten())


def first_loss(folder):
    return pytest.approx(read_metrics(folder / "run")[0]["loss"], rel=2e-6)


def saved_gradients(folder):
    """The gradients of the run's step, under transformers' names."""
    reader = dcp.HuggingFaceStorageReader(str(folder / "run" / "checkpoints" / "step-1"))
    stored = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size) for name, entry in stored.items() if name.endswith(".exp_avg")}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return {name.removeprefix("optimizer.").removesuffix(".exp_avg"): value for name, value in state.items()}


def assert_has_gradients_of(model, folder):
    assert_gradients_equal(loss_of(model), model, folder)


def assert_gradients_equal(loss, model, folder):
    loss.backward()
    assert loss.item() == first_loss(folder)
    ours = saved_gradients(folder)
    for name, parameter in model.named_parameters():
        name = name.removeprefix("model.")
        parts = [name]
        for fused, own in (("qkv_proj", ["q_proj", "k_proj", "v_proj"]), ("gate_up_proj", ["gate_proj", "up_proj"])):
            if fused in name:
                parts = [name.replace(fused, part) for part in own]
        if name.endswith("k_proj.bias") and parameter.grad.norm() < 1e-7:
            # Without RoPE this bias has no effect, and braid gives it no gradient in place of rounding noise.
            assert not ours.pop(name, torch.zeros(1)).any()
            continue
        if not parameter.numel():
            continue
        rows = 1 if ".experts." in name else 0
        error = (torch.cat([ours.pop(part) for part in parts], rows) - parameter.grad).norm() / parameter.grad.norm()
        assert error < 2e-5, name
    assert not ours


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_has_transformers_gradients_on_all_axes_and_exports_back(run, tmp_path, case):
    save_case(case, tmp_path / "model")
    assert run(f"train job.toml {ALL_AXES}") == ""
    model = load(tmp_path / "model")
    assert_has_gradients_of(model, tmp_path)
    assert run("export run out") == ""
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("gemma3_text", "--parallel.pp 2 --parallel.split_mode tracer --training.recompute selective"),
        ("phi3", "--parallel.pp 2 --parallel.split_mode tracer"),
        ("gemma2", "--parallel.tp 4 --parallel.sequence_parallel false --training.recompute full"),
        ("olmo2", "--parallel.pp 2 --parallel.tp 2 --parallel.schedule ZBVZeroBubble --training.recompute selective"),
        ("olmo3", "--parallel.pp 3 --parallel.split_mode tracer --parallel.split_points layers.1.mlp,layers.3"),
        ("qwen3", "--parallel.dp_replicate 2 --training.dtype bfloat16"),
        ("deepseek_v3", "--parallel.pp 2 --parallel.schedule ZBVZeroBubble --training.recompute selective"),
    ],
)
def test_verify_agrees_in_other_layouts(run, tmp_path, case, layout):
    save_case(case, tmp_path / "model", attention_dropout=0.1)
    run(f"verify job.toml --verify.steps 1 {layout}")


def test_a_reproducible_run_has_the_same_bits_in_any_layout(run, tmp_path):
    for case in ("gemma2", "olmo2"):
        save_case(case, tmp_path / case)
        job = f"train job.toml --model.path {case} --training.reproducible true --parallel.tp 2 --optimizer.lr 0.01"
        for index, layout in enumerate(("--parallel.threads 1", "--parallel.threads 3 --parallel.pp 2")):
            run(f"{job} --training.steps 3 --job.output {case}{index} {layout}")
        first, second = ([(m["loss"], m["grad_norm"]) for m in read_metrics(tmp_path / f"{case}{i}")] for i in (0, 1))
        assert first == second


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_from_scratch_is_planned_trained_resumed_and_exported(run, tmp_path, family):
    (tmp_path / "job.toml").write_text(JOB.replace('model.path = "model"', f'model.architecture = "{family}"'))
    window = "--model.sliding_window 9" if "sliding_window" in CASES[family] else ""
    shape = f"--model.flavour tiny --model.dim 24 --model.layers 6 --model.heads 3 --model.vocabulary {VOCABULARY}"
    job = f"job.toml {shape} {window}"
    run(f"plan {job} --parallel.auto 8 --plan.hardware {ROOT}/configs/hardware/h100.toml")
    run(f"train {job}")
    run("export run out")
    exported = load(tmp_path / "out")
    assert loss_of(exported).item() == first_loss(tmp_path)
    assert exported.config.model_type == family
    assert exported.config.tie_word_embeddings == (family in ("gemma2", "gemma3_text", "smollm3"))
    assert not window or exported.config.sliding_window == 9
    run(f"train {job} --training.steps 2")
    assert len(read_metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "qwen3"])
def test_a_shape_that_transformers_refuses_is_said_to_be_so(run, tmp_path, family):
    (tmp_path / "job.toml").write_text(JOB.replace('model.path = "model"', f'model.architecture = "{family}"'))
    shape = "--model.flavour tiny --model.dim 22 --model.heads 4 --model.kv_heads 2 --model.head_dim 6"
    outputs = run(f"train job.toml {shape} --model.vocabulary {VOCABULARY}"), run("export run out")
    assert {"transformers 5 cannot load" in output for output in outputs} == {family != "qwen3"}
    if family == "qwen3":
        assert loss_of(load(tmp_path / "out")).item() == first_loss(tmp_path)
    else:
        with pytest.raises(Exception, match="not a multiple of the number of attention heads"):
            load(tmp_path / "out")


def test_a_config_json_alone_gives_a_model_from_scratch(run, tmp_path):
    save_case("granite", tmp_path / "model")
    run("train job.toml --model.config model/config.json --model.vocabulary 110")
    run("export run out")
    exported = load(tmp_path / "out")
    assert loss_of(exported).item() == first_loss(tmp_path)
    assert (exported.config.logits_scaling, exported.config.vocab_size) == (1.7, 110)
    assert exported.model.norm.weight.eq(1).all()


@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="transformers 4 is not installed")
def test_transformers_4_reads_each_export_as_the_same_model_and_braid_reads_what_it_saves(run, tmp_path):
    cases = CASES | MIXTURES
    for case in cases:
        save_case(case, tmp_path / "five" / case)
        run(f"export five/{case} out/{case}")
    save_case("olmo3", tmp_path / "five" / "olmo3-yarn")
    edit(tmp_path / "five" / "olmo3-yarn", rope_parameters=None, rope_theta=90.0, rope_scaling=YARN)
    assert "layers with full attention" in run("export five/olmo3-yarn out/olmo3-yarn")
    script = """if True:
        import pathlib, sys, torch, transformers
        assert transformers.__version__.startswith("4.")
        for folder in pathlib.Path("out").iterdir():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, attn_implementation="eager", output_loading_info=True
            )
            assert not any(report.values()), report
            model.save_pretrained(f"four/{folder.name}")
            torch.save(model(torch.load("rows.pt")).logits, f"four/{folder.name}.pt")
    """
    torch.save(ROWS[:, :-1], tmp_path / "rows.pt")
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=200)
    for case in [*cases, "olmo3-yarn"]:
        theirs = torch.load(tmp_path / "four" / f"{case}.pt")
        if case in cases:
            torch.testing.assert_close(theirs, logits(load(tmp_path / "five" / case)), rtol=0, atol=2e-5, msg=case)
        run(f"train job.toml --model.path four/{case} --job.output four/{case}.run/run")
        loss = torch.nn.functional.cross_entropy(theirs.flatten(0, 1), ROWS[:, 1:].flatten())
        assert loss.item() == first_loss(tmp_path / "four" / f"{case}.run"), case


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gemma3_text", {"rope_parameters": {FULL: YARN, SLIDING: LINEAR}}),
        ("olmo2", {"rope_parameters": YARN}),
        ("olmo3", {"rope_parameters": YARN}),
        ("phi3-short", {"rope_parameters": CASES["phi3-short"]["rope_parameters"] | {"attention_factor": 1.4}}),
    ],
)
def test_a_rope_that_only_transformers_5_has_is_trained_and_said_to_be_so(run, tmp_path, case, settings):
    save_case(case, tmp_path / "model", **settings)
    model = load(tmp_path / "model")
    run("train job.toml")
    assert loss_of(model).item() == first_loss(tmp_path)
    assert "transformers 4" in run("export run out")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), rtol=0, atol=1e-6)
    run("train job.toml --model.path run --training.steps 2")


@pytest.mark.parametrize("original_format", [True, False])
def test_gemma_3_is_taken_out_of_a_multimodal_checkpoint(run, tmp_path, original_format):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | deepcopy(CASES["gemma3_text"]) | {"tie_word_embeddings": True}
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4)
    model = randomized(Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "model", save_original_format=original_format)
    # The published folders leave out the settings that have their defaults.
    saved = json.loads((tmp_path / "model" / "config.json").read_text())["text_config"]
    edit(tmp_path / "model", text_config={key: saved[key] for key in saved.keys() - {"hidden_activation"}})

    assert "no vision tower" in run(f"train job.toml {ALL_AXES}")
    assert loss_of(model).item() == first_loss(tmp_path)
    run("export run out")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), rtol=0, atol=2e-5)


@pytest.mark.parametrize("scaling", ["linear", "yarn"])
def test_the_jobs_keys_stretch_the_rope_of_the_layers_with_full_attention(run, tmp_path, scaling):
    save_case("gemma3_text", tmp_path / "model", max_position_embeddings=16, rope_parameters=None)
    run(f"train job.toml --model.rope_scaling {scaling} --model.rope_factor 3")
    run("export run out")
    exported = load(tmp_path / "out")
    assert loss_of(exported).item() == first_loss(tmp_path) != loss_of(load(tmp_path / "model")).item()
    assert [exported.config.rope_parameters[kind]["rope_type"] for kind in (FULL, SLIDING)] == [scaling, "default"]


def test_longrope_keeps_its_context_when_the_samples_are_longer(run, tmp_path):
    save_case("phi3", tmp_path / "model", max_position_embeddings=30)
    assert "max_position_embeddings stays" in run("train job.toml")
    run("export run out")
    for folder in ("model", "out"):
        assert loss_of(load(tmp_path / folder)).item() == first_loss(tmp_path)


@pytest.mark.parametrize(
    ("case", "changes", "options", "words"),
    [
        ("qwen2", {"hidden_act": "relu"}, "", "hidden_act must be"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "", 'but is "dynamic"'),
        ("qwen2", {"partial_rotary_factor": 0.5}, "", "partial_rotary_factor must be 1"),
        ("qwen3", {"use_sliding_window": False}, "", "layer_types has sliding_attention"),
        ("qwen3", {"layer_types": [FULL, "linear_attention", FULL, FULL]}, "", "layer_types must be"),
        ("smollm3", {"no_rope_layers": [1]}, "", "no_rope_layers must be a list of 1 or 0 for each of 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "", "use_bidirectional_attention must be false"),
        ("gemma2", {"attn_logit_softcapping": -1}, "", "attn_logit_softcapping must be a positive"),
        ("phi3", {"head_dim": 16}, "", "short_factor must have a number for each of the 6 pairs"),
        ("phi3", {}, "--model.rope_scaling yarn", "only by longrope"),
        ("phi3", {}, "--model.rope_factor 2", "model.rope_factor"),
        ("olmo3", {"layer_types": [SLIDING] * 4}, "--model.rope_scaling yarn", "all 4 layers of this olmo3 slide"),
        ("mistral", {}, "--model.vocabulary 50", "can only add"),
        ("mistral", {"model_type": "gpt_oss"}, "", 'but is "gpt_oss"'),
    ],
)
def test_what_braid_does_not_implement_is_refused_by_name(run, tmp_path, case, changes, options, words):
    save_case(case, tmp_path / "model")
    edit(tmp_path / "model", **changes)
    (line,) = run(f"train job.toml {options}", status=2).splitlines()
    assert words in line


def test_a_resumed_run_names_the_setting_that_has_changed(run, tmp_path):
    save_case("gemma2", tmp_path / "model")
    run("train job.toml")
    edit(tmp_path / "model", sliding_window=12, final_logit_softcapping=None)
    refusal = run("train job.toml --training.steps 2", status=2)
    assert "sliding_window from 11 to 12" in refusal
    assert "final_logit_softcapping from 2.5 to null" in refusal


def test_a_mistral_follows_its_layer_types_also_on_resuming(run, tmp_path):
    save_case("ministral", tmp_path / "model")
    edit(tmp_path / "model", model_type="mistral")
    run("train job.toml")
    run("export run out")
    for folder in ("model", "out"):
        assert loss_of(load(tmp_path / folder)).item() == first_loss(tmp_path)
    edit(tmp_path / "model", layer_types=[SLIDING] * 4)
    assert "layer_types from" in run("train job.toml --training.steps 2", status=2)
