"""Pretrained models beside transformers. They take 800 MB to download, so `./run test` leaves these tests out."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, read_metrics
from huggingface_hub import snapshot_download
from test_data import awkward_text, prose_and_code
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
"""


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def name(request):
    """A model that is in the Hugging Face cache. A process of its own downloads it, so that it can be timed out."""
    try:
        subprocess.run([sys.executable, "-c", DOWNLOAD, request.param], check=True, capture_output=True, timeout=200)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"the download failed: {' '.join(error.stderr.decode().split())[-200:]}")
    except subprocess.TimeoutExpired:
        pytest.skip("the download failed: it took more than 200 s")
    return request.param


def test_tokens_equal_the_tokenizers_packages(braid, name, tmp_path):
    file = f"{snapshot_download(name, allow_patterns='tokenizer.json', local_files_only=True)}/tokenizer.json"
    text = prose_and_code() + awkward_text(0, 300_000)
    (tmp_path / "text").write_bytes(text.encode())
    braid("prepare", "text", "--tokenizer", file, "--output", "tokens.npy", status=0, cwd=tmp_path)
    assert np.load(tmp_path / "tokens.npy").tolist() == Tokenizer.from_file(file).encode(text).ids


def test_the_loss_and_the_likeliest_text_equal_transformers(braid, name, tmp_path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True),
        AutoTokenizer.from_pretrained(name, local_files_only=True),
    )
    rows = torch.tensor(tokenizer((ROOT / "README.md").read_text()).input_ids).unfold(0, 129, 128)[:2]
    expected = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()
    (tmp_path / "job.toml").write_text(
        f"job.output = 'run'\nmodel.path = '{name}'\ndata = {{path = '{ROOT / 'README.md'}', shuffle = false}}\n"
        "training = {steps = 1, seq_len = 128, global_batch = 2}\ncheckpoint.interval = 0"
    )
    no_dropout = ["--model.dropout=0"] if "gpt2" in name else []
    for layout in ([], ["--parallel.pp=2", "--parallel.tp=2"]):
        braid("train", tmp_path / "job.toml", *layout, *no_dropout, status=0)
        loss = read_metrics(tmp_path / "run")[0]["loss"]
        print(f"{name} {layout}: {loss:.6f}, and {expected:.6f} in transformers")
        assert loss == pytest.approx(expected, abs=1e-4)

    prompt = "The capital of France is"
    greedy = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=12)[0]
    text = braid("generate", name, "--prompt", prompt, "--temperature=0", "-n", 12, status=0).stdout
    assert text == tokenizer.decode(greedy, skip_special_tokens=True) + "\n"
