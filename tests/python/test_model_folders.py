"""Hugging Face folders on their way in and out: their settings, their weights, and what export and generate do."""

import json
import os
import pty
import resource
import shutil
import signal
import stat
import subprocess

import numpy as np
import pytest
import torch
from conftest import read_metrics
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

SEQ_LEN, BATCH, VOCABULARY = 24, 4, 260
TOKENS = np.random.default_rng(0).choice([0, 1, 2, 5, 130, 131, 259], SEQ_LEN * BATCH + 1)
JOB = f"""
job.output = "run"
model.path = "model"
data = {{path = "tokens.npy", shuffle = false}}
training = {{steps = 1, seq_len = {SEQ_LEN}, global_batch = {BATCH}, microbatch = 2}}
checkpoint.interval = 1
parallel.timeout = 60
"""
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def save_model(folder, architecture="llama", **settings):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
    if architecture == "llama":
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(**common, **shape, **settings)
    else:
        dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0)
        config = GPT2Config(**common, **dropout, n_embd=16, n_layer=1, n_head=2, n_positions=SEQ_LEN)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def loss_and_norm(source):
    """Those of the job's first step in transformers."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    rows = torch.from_numpy(TOKENS).unfold(0, SEQ_LEN + 1, SEQ_LEN)
    loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    return pytest.approx((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()), rel=2e-5)


def first_step(folder):
    step = read_metrics(folder / "run")[0]
    return step["loss"], step["grad_norm"]


@pytest.fixture
def folder(tmp_path):
    """Holds job.toml, its tokens, and a Llama whose tokenizer has the bytes and four added tokens."""
    save_model(tmp_path)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<a>", "<b>", "<c>", "\x1b[2J"])
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    np.save(tmp_path / "tokens.npy", TOKENS)
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path


@pytest.fixture
def run(braid, folder):
    """run(command) returns all that the command prints."""

    def run(command, status=0, **options):
        process = braid(*command.split(), status=status, **{"cwd": folder} | options)
        assert status == 0 or process.stderr.count("\n") == 1, process.stderr
        return process.stdout + process.stderr

    return run


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("gpt2", {"num_attention_heads": 4}),
        ("gpt2", {"n_embd": 32, "hidden_size": 16, "n_layer": 3, "num_hidden_layers": 1}),
        ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}),
        ("llama", {"rope_scaling": SCALING, "max_position_embeddings": 32, "rope_theta": 50.0}),
        (
            "llama",
            {
                "rope_parameters": SCALING | {"original_max_position_embeddings": 999},
                "original_max_position_embeddings": 8,
            },
        ),
    ],
)
def test_settings_are_read_as_transformers_reads_them_and_exported_so(run, folder, architecture, changes):
    save_model(folder, architecture)
    edit(folder / "model" / "config.json", **changes)
    expected = loss_and_norm(folder / "model")
    run("train job.toml")
    assert first_step(folder) == expected
    run("export model out")
    assert first_step(folder) == loss_and_norm(folder / "out")


@pytest.mark.parametrize(
    ("padding", "tied", "layout"),
    [
        (2, False, ""),
        (-1, True, "--parallel.pp 2 --parallel.split_mode tracer --parallel.dp_shard 2"),
        (130, True, "--parallel.tp 2 --parallel.pp 2"),
        (0, False, "--parallel.tp 2 --parallel.dp_shard 2 --training.reproducible true"),
    ],
)
def test_the_padding_token_gets_no_gradient_from_the_lookup(run, folder, padding, tied, layout):
    save_model(folder, tie_word_embeddings=tied)
    edit(folder / "model" / "config.json", pad_token_id=padding)
    run(f"verify job.toml --verify.steps 1 {layout}")
    run(f"train job.toml {layout}")
    assert first_step(folder) == loss_and_norm(folder / "model")


def test_a_setting_is_used_harmless_named_or_refused(run, folder):
    assert run("export model plain").count("\n") == 1
    edit(folder / "model" / "config.json", logit_scale=2, rope_parameters={"rope_theta": 9.0, "mrope_section": [1]})
    output = run("export model out")
    assert "logit_scale" in output
    assert "rope_parameters.mrope_section" in output
    edit(folder / "model" / "config.json", is_causal=False)
    assert "is_causal must be true" in run("train job.toml", status=2)


def test_a_longer_context_and_another_rope_are_trained_and_exported(run, folder):
    save_model(folder, max_position_embeddings=16)
    assert "model.rope_scaling" in run("train job.toml --model.rope_factor 2", status=2)
    rope = "--model.rope_theta 77 --model.rope_scaling llama3 --model.rope_factor 2"
    assert "context of 16" in run(f"train job.toml {rope}")
    run("export run out")
    exported = json.loads((folder / "out" / "config.json").read_text())
    # transformers 4 reads only these two, and 5 reads them too.
    assert "rope_parameters" not in exported
    assert exported["rope_theta"] == 77
    assert exported["rope_scaling"] == SCALING | {"factor": 2, "original_max_position_embeddings": 16}
    assert exported["max_position_embeddings"] == SEQ_LEN
    shutil.copy(folder / "out" / "config.json", folder / "model")
    assert first_step(folder) == loss_and_norm(folder / "model")


def test_a_folder_with_a_second_model_in_it_is_refused(run, folder):
    run("train job.toml")
    shutil.copytree(folder / "model", folder / "run", dirs_exist_ok=True)
    assert "run/checkpoints/step-1" in run("export run out", status=2)
    run("export run/checkpoints/step-1 out")

    (folder / "model" / "adapter_config.json").write_text("{}")
    for command in ("train job.toml --job.output other", "export model merged", "generate model"):
        assert "PEFT adapter" in run(command, status=2)


def test_weights_are_never_chosen_among_several_in_silence(run, folder):
    single = folder / "model" / "model.safetensors"
    weights = load_file(single)
    save_file(weights, folder / "model" / "part.safetensors")
    assert "part.safetensors" in run("export model a")

    index = {"weight_map": dict.fromkeys(weights, "part.safetensors")}
    (folder / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "two sets of weights" in run("export model b", status=2)
    (folder / "model" / "part.safetensors").unlink()
    assert "model.safetensors.index.json" in run("export model b")

    save_file({name: weight.double() for name, weight in weights.items()}, single)
    assert "float64" in run("export model c")
    save_file(weights | {"norm.weight": torch.zeros(16)}, single)
    assert "'model.norm.weight' and as 'norm.weight'" in run("export model d", status=2)


@pytest.mark.parametrize(
    "size", ["vocab_size", "hidden_size", "intermediate_size", "head_dim", "num_attention_heads", "n_positions"]
)
def test_a_config_far_larger_than_its_weights_is_refused(run, folder, size):
    save_model(folder, "gpt2" if size == "n_positions" else "llama")
    edit(folder / "model" / "config.json", **{"hidden_size": 2**14, size: 2**24})
    assert "its weights have only" in run("generate model", status=2)


@pytest.mark.parametrize(
    ("variable", "value"), [("HF_HOME", "~/cache"), ("HF_HUB_CACHE", "${HOME}/cache/hub"), ("HF_HOME", "$HOME/cache")]
)
def test_the_caches_variables_are_expanded(run, folder, monkeypatch, variable, value):
    entry = folder / "cache" / "hub" / "models--some--model"
    shutil.copytree(folder / "model", entry / "snapshots" / "0abc")
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text("0abc")
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    assert str(entry) in run("export some/model out", env={"HOME": str(folder), variable: value})


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def test_export_fills_an_empty_folder_and_is_no_wider_than_its_source(run, folder):
    out = folder / "out"
    out.mkdir(mode=0o710)
    before = out.stat()
    (folder / "model" / "model.safetensors").chmod(0o640)
    run("export ../model .", cwd=out)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert {path.name for path in out.iterdir()} >= {"config.json", "model.safetensors", "tokenizer.json"}
    assert all(mode & ~0o640 == 0 for mode in modes(out))

    (folder / "model").chmod(0o700)
    run("export model new/inner/")
    assert (modes(folder / "new"), modes(folder / "new" / "inner")) == ({0o700}, {0o600})


def test_an_export_that_fails_or_is_interrupted_leaves_nothing(bin_dir, folder):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    # The weights fit within the limit, and this file, which comes after them, does not.
    (folder / "model" / "tokenizer.model").write_bytes(bytes(200_000))
    (folder / "empty").mkdir()
    for name in ("empty", "new/inner"):
        command = [bin_dir / "braid", "export", "model", name]
        process = subprocess.run(command, cwd=folder, preexec_fn=limit_files, capture_output=True, text=True)
        assert process.returncode == 1
        assert "tokenizer.model" in process.stderr

    # So many files take long enough to write that the export can be caught among them.
    templates = folder / "model" / "additional_chat_templates"
    templates.mkdir()
    for index in range(5000):
        (templates / f"{index}.jinja").touch()
    with subprocess.Popen([bin_dir / "braid", "export", "model", "empty"], cwd=folder) as process:
        while not (folder / "empty" / "model.safetensors").exists():
            assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        loadable = (folder / "empty" / "config.json").exists()
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    assert (process.returncode, loadable) == (-signal.SIGINT, False)
    assert not list((folder / "empty").iterdir())
    assert not (folder / "new").exists()


def always_predict(folder, token):
    """Gives the Llama weights under which `token` is always the likeliest."""
    file = folder / "model" / "model.safetensors"
    weights = {name: torch.zeros_like(weight) for name, weight in load_file(file).items()}
    for weight in (
        weights["model.embed_tokens.weight"],
        weights["model.norm.weight"],
        weights["lm_head.weight"][token],
    ):
        weight.fill_(1)
    save_file(weights, file)


def test_generate_stops_at_the_models_own_end_tokens_and_names_what_it_does_not_follow(run, folder):
    always_predict(folder, 257)
    assert run("generate model -p x -n 2 --temperature 0") == "x<b><b>\n"
    edit(folder / "model" / "generation_config.json", eos_token_id=[256, 257], num_beams=2)
    edit(folder / "model" / "config.json", max_position_embeddings=2)
    output = run("generate model -p xyz --temperature 0 --top-k 3")
    assert output.startswith("xyz\n")
    assert all(words in output for words in ("num_beams", "--top-k has no effect", "context of 2"))


def test_generate_refuses_tokens_that_the_model_lacks_and_weights_that_are_not_finite(braid, run, folder):
    tokenizer = Tokenizer.from_file(str(folder / "model" / "tokenizer.json"))
    tokenizer.add_tokens(["<late>"])
    tokenizer.save(str(folder / "larger.json"))
    assert "260 ('<late>')" in run("generate model --tokenizer larger.json -p <late>", status=2)
    file = folder / "model" / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight": torch.full((16,), torch.nan)}, file)
    assert "not finite" in run("generate model -p x", status=2)


def test_generate_reports_a_full_disk_and_cannot_steer_a_terminal(bin_dir, folder):
    always_predict(folder, 259)
    command = [bin_dir / "braid", "generate", folder / "model", "-p", "é", "--temperature=0", "-n"]
    with open("/dev/full", "w") as full:
        process = subprocess.run([*command, "1000000000"], stdout=full, stderr=subprocess.PIPE, timeout=60)
    assert process.returncode == 1
    assert b"standard output" in process.stderr

    screen, terminal = pty.openpty()
    subprocess.run([*command, "1"], stdout=terminal, check=True)
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(screen, 99)
    os.close(screen)
    os.close(terminal)
    assert shown.decode() == "é\\x1b[2J\r\n"
