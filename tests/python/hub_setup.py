"""The fixtures and helpers of the tests of models by name: a small model on a mock of the hub, and an empty cache."""

import os
import socket
from contextlib import ExitStack, closing

import pytest
import torch
from conftest import snapshot, wait_until
from mock_hub import Hub, etag_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from chaos.jobs import Job

NAME, ENTRY, TOKEN, WEIGHTS = "some/model", "models--some--model", "hf_made_up_for_this_test", "model.safetensors"
JOB = f"""
job = {{output = "run", device = "cpu"}}
model.path = "{NAME}"
data.path = "text"
training = {{steps = 2, seq_len = 8, global_batch = 4}}
parallel.timeout = 60
"""
UNUSED = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "original/tokenizer.model"]
PART = 20_000


def model_files(folder, seed, **saving):
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(**shape, vocab_size=256, initializer_range=0.3, bos_token_id=None, eos_token_id=None)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, **saving)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=templates).save_pretrained(folder)
    return {str(path.relative_to(folder)): body for path, body in snapshot(folder).items()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return model_files(tmp_path_factory.mktemp("model"), 0)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Another model of the same shape, in several files."""
    return model_files(tmp_path_factory.mktemp("model"), 1, max_shard_size="20KB")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home" / "hub"


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with closing(Hub(NAME)) as hub:
        hub.publish(dict.fromkeys(UNUSED, b"unused") | files)
        for name in list(os.environ):
            if name.upper().endswith("_PROXY") or name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.chdir(tmp_path)
        (tmp_path / "job.toml").write_text(JOB)
        (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 50)
        yield hub


@pytest.fixture
def run(braid, hub):
    """run(command, VARIABLE=value) returns all of the output. The default command needs the whole model."""

    def call(command=f"generate {NAME} -n 1", status=0, **env):
        process = braid(*command.split(), status=status, env=env, timeout=60)
        return process.stdout + process.stderr

    return call


@pytest.fixture
def start(bin_dir, hub):
    with ExitStack() as stack:

        def call(command, **env):
            variables = [f"{name}={value}" for name, value in env.items()]
            return stack.enter_context(Job(["env", *variables, bin_dir / "braid", *command.split()]))

        yield call


def cached(cache, ref="main"):
    folder = cache / ENTRY / "snapshots" / (cache / ENTRY / "refs" / ref).read_text()
    return {str(path.relative_to(folder)): body for path, body in snapshot(folder).items()}


def part_of(cache, files):
    return cache / ENTRY / "blobs" / f"{etag_of(WEIGHTS, files[WEIGHTS])}.incomplete"


def spoil_weights(hub, times=None, **changes):
    """Changes the CDN's first replies, or all of them."""

    def tamper(request, reply):
        if request.server == "cdn" and (times is None or len(hub.downloads(WEIGHTS)) <= times):
            vars(reply).update(changes)

    hub.tamper = tamper


def wait_for_part(cache, files):
    wait_until(lambda: part_of(cache, files).exists() and part_of(cache, files).stat().st_size == PART)


def start_ranks(start, caches, options=""):
    """Starts a rank for each cache, as a cluster's launcher does."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"WORLD_SIZE": len(caches), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    command = f"train job.toml --parallel.dp_shard {len(caches)} {options}"
    return [start(command, RANK=rank, HF_HUB_CACHE=cache, **meeting) for rank, cache in enumerate(caches)]
