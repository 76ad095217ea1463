"""braid train as a user runs it: its numbers beside transformers', its output, and its refusals."""

import fcntl
import json
import math
import os
import pty
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from conftest import DEVICE, ROOT, losses, read_metrics
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from scripts.make_chats import make_chats, write_chats

STEPS, SEQ_LEN, BATCH, VOCABULARY, LR, WARMUP = 20, 17, 7, 101, 3e-3, 4
TOKENS = np.random.default_rng(0).zipf(1.3, STEPS * BATCH * SEQ_LEN + 1) % VOCABULARY
JOB = f"""
job.output = "run"
model.path = "model"
data = {{path = "tokens.npy", shuffle = false}}
training = {{steps = {STEPS}, seq_len = {SEQ_LEN}, global_batch = {BATCH}, microbatch = 2}}
optimizer = {{lr = {LR}, warmup_steps = {WARMUP}}}
parallel.timeout = 60
checkpoint.interval = 0
"""
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def llama(**settings):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, intermediate_size=70, initializer_range=0.1, **shape, **settings)
    )


def gpt2():
    torch.manual_seed(0)
    dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0)
    shape = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 20, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, initializer_range=0.1, **shape, **dropout))


def train_in_transformers(model):
    """Each step's loss and gradient norm."""
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() >= 2) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), eps=1e-8)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / WARMUP, 1))
    curve = []
    for rows in torch.from_numpy(TOKENS).unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH):
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()
    return curve


def train_with_pytorchs_muon(model, steps, z_loss):
    blocks = {name: p for name, p in model.named_parameters() if ".layers." in name and p.dim() == 2}
    rest = [p for name, p in model.named_parameters() if name not in blocks]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in rest]
    optimizers = [
        torch.optim.Muon(blocks.values(), lr=LR, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), eps=1e-8),
    ]
    for rows in torch.from_numpy(TOKENS).unfold(0, SEQ_LEN + 1, SEQ_LEN).split(BATCH)[:steps]:
        logits = model(rows[:, :-1]).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten())
        (loss + z_loss * logits.logsumexp(1).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield loss.item()


def assert_follows(metrics, curve):
    assert losses(metrics) == pytest.approx([loss for loss, _ in curve], abs=1e-4, rel=0)
    assert [step["grad_norm"] for step in metrics] == pytest.approx([norm for _, norm in curve], rel=1e-4)


@pytest.fixture(scope="module")
def reference():
    return train_in_transformers(llama())


@pytest.fixture
def folder(tmp_path):
    """Holds job.toml, with its model and its data."""
    folder = tmp_path / "déjà vu"
    llama().save_pretrained(folder / "model")
    np.save(folder / "tokens.npy", TOKENS.astype(np.uint16))
    (folder / "job.toml").write_text(JOB)
    return folder


@pytest.fixture
def train(braid, folder):
    """train(options) runs the job and returns its metrics."""

    def run(options=""):
        if DEVICE == "cuda" and not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        braid(
            "train",
            "job.toml",
            "--job.device",
            DEVICE,
            "--training.dtype=float32",
            *options.split(),
            status=0,
            cwd=folder,
        )
        return read_metrics(folder / "run")

    return run


@pytest.fixture
def refusal(braid, folder):
    """refusal(options) returns the one line with which a job of four ranks is refused before it starts."""

    def run(options=""):
        layout = ["--parallel.pp=2", "--parallel.dp_shard=2"]
        process = braid("train", "job.toml", *layout, *options.split(), status=2, cwd=folder)
        assert not process.stdout
        assert not (folder / "run").exists()
        (line,) = process.stderr.splitlines()
        return line

    return run


def edit_config(folder, **changes):
    file = folder / "model" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "--parallel.pp 2 --parallel.dp_shard 2",
        "--parallel.pp 2 --parallel.tp 3 --training.reproducible true",
        "--parallel.pp 3 --parallel.schedule gpipe --parallel.split_points layers.1,norm --parallel.backend gloo",
        "--parallel.dp_shard 3 --training.microbatch 1 --parallel.reshard_after_forward true",
        "--parallel.dp_replicate 2 --parallel.dp_shard 2 --parallel.accumulation sharded --training.recompute full",
        "--parallel.pp 2 --parallel.schedule ZBVZeroBubble --parallel.dp_replicate 2 --training.recompute selective",
        "--parallel.pp 2 --parallel.schedule Interleaved1F1B --parallel.stages_per_rank 3 --parallel.split_mode tracer",
    ],
)
def test_each_layout_follows_transformers(train, reference, layout):
    assert_follows(train(layout), reference)


def test_a_schedule_file_places_the_stages(train, folder, reference):
    (folder / "own.csv").write_text("1F0,1F1,1B1,1B0\n0F0,0F1,2F0,2F1,2I1,2I0,2W0,2W1,0B0,0B1\n")
    assert_follows(train("--parallel.pp 2 --parallel.schedule_file own.csv --training.microbatch 4"), reference)


def test_tied_bfloat16_weights_in_several_files_with_scaled_rope(train, folder):
    def model():
        rope = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}
        return llama(tie_word_embeddings=True, head_dim=10, rope_parameters=rope)

    shutil.rmtree(folder / "model")
    stored = model().bfloat16()
    stored.save_pretrained(folder / "model", max_shard_size="50KB")
    assert (folder / "model" / "model.safetensors.index.json").exists()
    widened = model()
    widened.load_state_dict(stored.state_dict())
    curve = train_in_transformers(widened)
    assert_follows(train("--parallel.pp 2 --parallel.dp_shard 2"), curve)

    edit_config(folder, rope_parameters=None, rope_theta=500, rope_scaling={"type": "llama3", **LLAMA3_ROPE})
    assert_follows(train(), curve)


def test_the_seed_and_not_the_layout_decides_a_run_from_scratch(train):
    job = "--model.flavour tiny --model.dim 32 --data.shuffle true"
    alone = losses(train(job))
    assert losses(train(f"{job} --parallel.pp 2 --parallel.dp_shard 3")) == pytest.approx(alone, abs=1e-4, rel=0)
    assert losses(train(f"{job} --job.seed 1")) != pytest.approx(alone, abs=1e-2)


def test_bfloat16_is_near_float32_but_not_the_same(train, reference):
    rounded = losses(train("--training.dtype bfloat16"))
    assert 1e-4 < max(abs(ours - loss) for ours, (loss, _) in zip(rounded, reference, strict=True)) < 5e-2


def test_metrics_have_every_field_for_every_step(train):
    metrics = train("--parallel.dp_shard 2")
    assert [step["step"] for step in metrics] == list(range(1, STEPS + 1))
    assert [step["lr"] for step in metrics[:5]] == pytest.approx([LR / 4, LR / 2, 3 * LR / 4, LR, LR], rel=1e-15)
    for step in metrics:
        fields = {"step", "loss", "grad_norm", "lr", "tokens", "trained_tokens", "tokens_per_second", "peak_memory_mb"}
        assert set(step) - ({"mfu"} if DEVICE == "cuda" else set()) == fields
        assert step["tokens_per_second"] > 0
        assert 10 < step["peak_memory_mb"] < 2000


def test_a_second_run_keeps_the_first_and_its_saved_settings_repeat_it(braid, train, folder):
    first = train("--training.steps 3 --optimizer.lr 0.01 --parallel.pp 2")
    process = braid("train", folder / "run" / "resolved.toml", status=0)
    assert "earlier-1" in process.stdout
    assert losses(read_metrics(folder / "run")) == losses(first)
    assert len(train("--training.steps 1")) == 1
    assert read_metrics(folder / "run" / "earlier-1") == first
    assert len(read_metrics(folder / "run" / "earlier-2")) == 3


def test_a_folder_in_use_is_refused_untouched(braid, train, folder):
    first = train("--training.steps 1")
    held = os.open(folder / "run", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert "another job is running" in braid("train", folder / "job.toml", status=2).stderr
    os.close(held)
    assert read_metrics(folder / "run") == first


def test_a_run_that_diverges_stops_with_one_message(braid, folder):
    process = braid("train", folder / "job.toml", "--optimizer.lr=1e30", "--parallel.pp=2", status=1)
    assert process.stderr.count("lower optimizer.lr") == 1
    assert all(math.isfinite(loss) for loss in losses(read_metrics(folder / "run")))


def test_a_launcher_must_start_the_ranks_that_the_job_needs(braid, bin_dir, folder, reference):
    command = ["launch", "-n", 2, "--", bin_dir / "braid", "train", folder / "job.toml"]
    braid(*command, "--parallel.dp_shard=2", status=0)
    assert_follows(read_metrics(folder / "run"), reference)
    assert "dp_shard" in braid(*command, "--parallel.dp_shard=3", status=2).stderr


def test_a_terminal_shows_every_step_and_a_pipe_gets_plain_lines(braid, bin_dir, folder):
    arguments = ["train", folder / "job.toml", "--training.steps=40"]
    piped = braid(*arguments, status=0).stdout
    assert len(re.findall(r"^step +\d+/40 +loss +\d\.\d+ .* tokens/s +\d+:\d\d left$", piped, re.MULTILINE)) == 20
    assert "\x1b" not in piped

    for no_color in ("", "1"):
        screen, terminal = pty.openpty()
        variables = os.environ | {"TERM": "xterm", "NO_COLOR": no_color}
        with subprocess.Popen([bin_dir / "braid", *arguments], stdout=terminal, env=variables):
            os.close(terminal)
            shown = b""
            while b"done in" not in shown:
                shown += os.read(screen, 1 << 16)
        os.close(screen)
        assert shown.count(b"tokens/s") == 40
        assert shown.count(b"\r\x1b[K") == shown.count(b" left [") == 19
        assert (b"\x1b[0m" in shown) != bool(no_color)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--training.seq-len 8", ["training.seq-len", "'training.seq_len'"]),
        ("--parallel.schedule 1F1", ["parallel.schedule", "'1F1B'"]),
        ("--optimizer.lr -1", ["optimizer.lr", "at least 0"]),
        ("--parallel.pp 8", ["parallel.pp", "lower it to 7"]),
        ("--parallel.split_points layers.9", ["layers.9", "layers.3"]),
        ("--job.device cpu --parallel.backend nccl", ["parallel.backend", "job.device is cpu"]),
        ("--parallel.schedule_file absent.csv", ["absent.csv"]),
        ("--data.path absent.txt", ["data.path", "absent.txt"]),
        ("--model.path absent", ["model.path", "no folder 'absent'", "hf download absent"]),
        ("--model.flavour tiny --model.vocabulary 50", ["tokens.npy", "position", "0 to 49"]),
        ("--model.flavour 70B --model.layers 4000", ["GB", "smaller model"]),
        ("--job.output tokens.npy", ["job.output", "tokens.npy"]),
    ],
)
def test_a_bad_job_is_refused_before_it_starts(refusal, options, words):
    line = refusal(options)
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"model_type": "falcon"}, "model_type"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 71}, "layers.0.mlp.gate_proj.weight"),
        ({"num_hidden_layers": 5}, "lacks the tensor 'layers.4."),
        ({"num_hidden_layers": 3}, "has the tensor 'layers.3."),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_folder_that_is_not_this_llama_is_refused(refusal, folder, changes, word):
    edit_config(folder, **changes)
    assert word in refusal()


def test_damaged_or_quantised_weights_are_refused(refusal, folder):
    file = folder / "model" / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}, file)
    assert "calls for floats" in refusal()
    file.write_bytes(file.read_bytes()[:-100])
    assert "cut short" in refusal()


def test_text_is_not_fed_as_bytes_to_a_model_with_another_tokenizer(refusal, folder):
    (folder / "model" / "tokenizer.model").write_text("")
    assert "tokenizer.model" in refusal("--data.path job.toml")


def test_verify_agrees_in_a_layout_and_names_the_worst_when_held_to_less_than_rounding(braid, folder):
    command = ["verify", folder / "job.toml", "--parallel.pp=2", "--parallel.tp=2"]
    assert "all 39 gradients agree" in braid(*command, status=0).stdout
    process = braid(*command, "--verify.tolerance=1e-9", status=1)
    assert re.search(r"\de-0\d  \S+\.weight  MISMATCH", process.stdout)
    assert process.stderr.count("differs from one process") == 1
    assert not (folder / "run").exists()


def test_gpt2_follows_transformers(train, folder):
    shutil.rmtree(folder / "model")
    gpt2().save_pretrained(folder / "model")
    curve = train_in_transformers(gpt2())
    for layout in ("", "--parallel.tp 2 --parallel.pp 2"):
        assert_follows(train(layout), curve)


@pytest.mark.parametrize("name", sorted(file.name for file in (ROOT / "configs").glob("*.toml")))
def test_the_shipped_jobs_learn(braid, tmp_path, tmp_path_factory, name):
    options = ["--training.steps=30", "--training.global_batch=4", "--optimizer.warmup_steps=5"]
    data = [] if name in ("quickstart.toml", "experts.toml") else ["--data.path", ROOT / "docs"]
    model = ["--model.flavour=tiny", "--optimizer.lr=3e-3"] if name in ("finetune.toml", "chat.toml") else []
    if name == "chat.toml":
        inputs = tmp_path_factory.mktemp("inputs")
        write_chats(inputs / "chats.jsonl", make_chats(100))
        (inputs / "t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}")
        data = ["--data.path", inputs / "chats.jsonl", "--data.chat_template", inputs / "t.jinja"]
    braid("train", ROOT / "configs" / name, "--job.output", tmp_path, *options, *data, *model, status=0)
    curve = losses(read_metrics(tmp_path))
    assert curve[-1] < curve[0] - 1.5


@pytest.mark.parametrize("layout", ["", "--parallel.pp=2 --parallel.dp_shard=2 --parallel.tp=3"])
def test_muon_with_z_loss_follows_pytorchs(braid, train, folder, layout):
    """Muon's bfloat16 iterations magnify rounding. The yardstick is PyTorch itself, from weights one bit apart."""
    first, model, twin = llama().state_dict(), llama(), llama()
    for parameter in twin.parameters():
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    curve, _ = (list(train_with_pytorchs_muon(one, steps=3, z_loss=0.01)) for one in (model, twin))
    options = "--optimizer.name=muon --training.z_loss=0.01 --optimizer.warmup_steps=0 --training.steps=3"
    assert losses(train(f"{options} --checkpoint.interval=3 {layout}")) == pytest.approx(curve, abs=5e-4, rel=0)
    braid("export", folder / "run", folder / "trained", status=0)

    def errors_of_updates(weights):
        return [(weights[name] - end).norm() / (end - first[name]).norm() for name, end in model.state_dict().items()]

    ours = errors_of_updates(load_file(folder / "trained" / "model.safetensors"))
    assert max(ours) < 2 * max(errors_of_updates(twin.state_dict())) < 0.1
