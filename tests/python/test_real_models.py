"""Pretrained models beside transformers. They are downloaded, about 800 MB, so only `./run test-models` runs these."""

import numpy as np
import pytest
import torch
from conftest import ROOT, read_metrics
from huggingface_hub import snapshot_download
from test_data import awkward_text, prose_and_code
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.real_models


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def name(request):
    snapshot_download(request.param, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    return request.param


def test_tokens_equal_the_tokenizers_packages(braid, name, tmp_path):
    file = f"{snapshot_download(name, allow_patterns='tokenizer.json')}/tokenizer.json"
    text = prose_and_code() + awkward_text(0, 300_000)
    (tmp_path / "text").write_bytes(text.encode())
    braid("prepare", "text", "--tokenizer", file, "--output", "tokens.npy", status=0, cwd=tmp_path)
    assert np.load(tmp_path / "tokens.npy").tolist() == Tokenizer.from_file(file).encode(text).ids


def test_the_loss_and_the_likeliest_text_equal_transformers(braid, name, tmp_path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    rows = torch.tensor(tokenizer((ROOT / "README.md").read_text()).input_ids).unfold(0, 129, 128)[:2]
    expected = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()
    (tmp_path / "job.toml").write_text(
        f"job.output = 'run'\nmodel.path = '{name}'\ndata = {{path = '{ROOT / 'README.md'}', shuffle = false}}\n"
        "training = {steps = 1, seq_len = 128, global_batch = 2}"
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
