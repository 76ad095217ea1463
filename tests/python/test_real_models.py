"""Pretrained models beside transformers. They take 800 MB to download, so `./run test` leaves these tests out."""

import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch
from conftest import ROOT, losses, read_metrics
from huggingface_hub import model_info, snapshot_download
from test_data import prose_and_code
from tokenizer_kinds import awkward_text
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.make_chats import OPENING, SIGN_OFF, make_chats, write_chats

DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
"""


@pytest.fixture(scope="session")
def offline():
    """Replaces the fixture that keeps every other test away from the hub."""


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def name(request):
    """A model that is in the Hugging Face cache. A process of its own downloads it, so that it can be timed out."""
    try:
        subprocess.run([sys.executable, "-c", DOWNLOAD, request.param], check=True, capture_output=True, timeout=200)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"the download failed: {error.stderr.decode().strip().splitlines()[-1]}")
    except subprocess.TimeoutExpired:
        pytest.skip("the download failed: it took more than 200 s")
    return request.param


def test_one_command_fine_tunes_a_model_by_name_on_an_empty_cache(braid, tmp_path):
    name, cache = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "cache"
    try:
        model_info(name, timeout=30)
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"the download failed: {error}")
    options = [
        "--data.path",
        ROOT / "docs" / "*.md",
        "--job.output",
        tmp_path / "run",
        "--training.steps=3",
        "--checkpoint.interval=0",
    ]
    braid(
        "train", ROOT / "configs" / "finetune.toml", *options, status=0, env={"HF_HUB_CACHE": str(cache)}, timeout=280
    )
    # A model that knew no English would have a loss of 10.8.
    assert [loss < 6 for loss in losses(read_metrics(tmp_path / "run"))] == [True] * 3
    assert [path.name for path in cache.rglob("*.safetensors")] == ["model.safetensors"]
    AutoModelForCausalLM.from_pretrained(name, cache_dir=cache, local_files_only=True)
    assert AutoTokenizer.from_pretrained(name, cache_dir=cache, local_files_only=True).chat_template


def tokenizer_file(name):
    return f"{snapshot_download(name, allow_patterns='tokenizer.json', local_files_only=True)}/tokenizer.json"


def test_tokens_equal_the_tokenizers_packages(braid, name, tmp_path):
    file = tokenizer_file(name)
    text = prose_and_code() + awkward_text(0, 300_000)
    (tmp_path / "text").write_bytes(text.encode())
    braid("prepare", "text", "--tokenizer", file, "--output", "tokens.npy", status=0, cwd=tmp_path)
    assert np.load(tmp_path / "tokens.npy").tolist() == Tokenizer.from_file(file).encode(text).ids


def test_the_loss_and_the_likeliest_text_equal_transformers(braid, name, tmp_path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True),
        AutoTokenizer.from_pretrained(name, local_files_only=True),
    )
    # Not `tokenizer`, which in transformers 5.9 drops the Digits step of SmolLM2's.
    trained = Tokenizer.from_file(tokenizer_file(name))
    rows = torch.tensor(trained.encode((ROOT / "README.md").read_text()).ids).unfold(0, 129, 128)[:2]
    expected = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()
    (tmp_path / "job.toml").write_text(
        f"model.path = '{name}'\ndata = {{path = '{ROOT / 'README.md'}', shuffle = false}}\n"
        "training = {steps = 1, seq_len = 128, global_batch = 2}\ncheckpoint.interval = 0"
    )
    no_dropout = ["--model.dropout=0"] if "gpt2" in name else []
    for layout in ([], ["--parallel.pp=2", "--parallel.tp=2"]):
        run = tmp_path / f"run-{len(layout)}"
        options = [f"--job.output={run}", *layout, *no_dropout]
        assert "config.json" not in braid("train", tmp_path / "job.toml", *options, status=0).stderr
        loss = read_metrics(run)[0]["loss"]
        print(f"{name} {layout}: {loss:.6f}, and {expected:.6f} in transformers")
        assert loss == pytest.approx(expected, abs=1e-4)

    prompt = "The capital of France is"
    greedy = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=12)[0]
    text = braid("generate", name, "--prompt", prompt, "--temperature=0", "-n", 12, status=0).stdout
    assert text == tokenizer.decode(greedy, skip_special_tokens=True) + "\n"


def test_an_export_has_the_trained_tokens_and_the_same_special_tokens_and_templates(braid, name, tmp_path):
    assert braid("export", name, tmp_path / "out", "--dtype=bf16", status=0).stderr == ""
    source, exported = (
        AutoTokenizer.from_pretrained(place, local_files_only=True) for place in (name, tmp_path / "out")
    )
    text = awkward_text(1, 10_000)
    assert exported(text).input_ids == Tokenizer.from_file(tokenizer_file(name)).encode(text).ids
    assert (exported.special_tokens_map, exported.chat_template) == (source.special_tokens_map, source.chat_template)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct"], indirect=True)
def test_the_chat_job_teaches_a_way_of_answering_that_generate_and_the_export_keep(braid, name, tmp_path):
    chats = [chat for chat in make_chats(400) if len(str(chat)) < 500]
    held_out = chats[:8]
    write_chats(tmp_path / "chats.parquet", chats[8:])
    options = "--data.path chats.parquet --job.output run --training.seq_len 192 --training.steps 16"
    braid("train", ROOT / "configs" / "chat.toml", *options.split(), status=0, cwd=tmp_path, timeout=280)
    braid("export", "run", "out", status=0, cwd=tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    def prompt_of(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    @torch.no_grad()
    def loss_of_last_answers(model):
        total = 0
        for chat in held_out:
            tokens = tokenizer.apply_chat_template(chat["messages"], return_tensors="pt")["input_ids"][:, :-1]
            labels = tokens.clone()
            labels[:, : prompt_of(chat["messages"][:-1]).shape[1]] = -100
            total += model(tokens, labels=labels).loss.item()
        return total

    assert loss_of_last_answers(tuned) < loss_of_last_answers(AutoModelForCausalLM.from_pretrained(name).float()) / 2
    question = "How should I clean a small boat?"
    prompt = prompt_of([{"role": "user", "content": question}])
    answer = tuned.generate(prompt, max_new_tokens=150, do_sample=False)[0, prompt.shape[1] :]
    text = braid("generate", "run", "--chat", "--prompt", question, "--temperature=0", status=0, cwd=tmp_path).stdout
    assert tokenizer.decode(answer) == text.strip() + "<|im_end|>"
    assert text.startswith(OPENING)
    assert text.strip().endswith(SIGN_OFF)
