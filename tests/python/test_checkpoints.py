"""Runs that are stopped, killed and damaged, and models on their way out to PyTorch and transformers and back."""

import json
import os
import random
import shutil
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from conftest import ROOT, lines_in, read_metrics, snapshot, wait_until
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS = 12
JOB = f"""
job.output = "run"
model = {{dim = 24, layers = 2, heads = 3, vocabulary = 259}}
data.path = "text"
training = {{steps = {STEPS}, seq_len = 16, global_batch = 5, microbatch = 1}}
optimizer = {{lr = 0.01, warmup_steps = 5, decay = "cosine"}}
checkpoint = {{interval = 3, keep = 0}}
parallel.timeout = 60
"""
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    shutil.copy(ROOT / "run", tmp_path / "text")
    return tmp_path


@pytest.fixture
def train(braid, folder):
    return lambda options="", status=0: braid("train", "job.toml", *options.split(), status=status, cwd=folder)


def curve(run):
    return [(step["step"], step["loss"], step["grad_norm"], step["lr"]) for step in read_metrics(run)]


def read_with_pytorch(checkpoint):
    reader = dcp.HuggingFaceStorageReader(str(checkpoint))
    listed = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in listed.items()}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def assert_same_end(run, other, step=STEPS):
    assert curve(run) == curve(other)
    ours, theirs = (read_with_pytorch(path / "checkpoints" / f"step-{step}") for path in (run, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def forget_after(run, step):
    for checkpoint in (run / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)


def test_resuming_in_warm_up_and_in_decay_gives_the_unbroken_run_bit_for_bit(train, folder):
    job = "--model.architecture gpt2 --parallel.pp 2 --parallel.tp 2 --parallel.dp_shard 2"
    train(job)
    shutil.copytree(folder / "run", folder / "unbroken")
    for step in (3, 9):
        forget_after(folder / "run", step)
        assert f"checkpoint of step {step}" in train(job).stdout
        assert_same_end(folder / "run", folder / "unbroken")


def test_kills_at_random_moments_and_new_layouts_change_no_bit_in_reproducible_mode(bin_dir, train, folder):
    job = "--training.reproducible true --training.steps 60 --parallel.threads 1"
    job += " --checkpoint.interval 1 --checkpoint.keep 2"
    train(f"{job} --job.output unbroken")
    chance = random.Random(0)
    for _ in range(10):
        layout = chance.choice(["pp=2", "dp_shard=2", "dp_shard=3", "dp_replicate=2", "pp=1"])
        options = [*job.split(), f"--parallel.{layout}", f"--checkpoint.async={chance.choice(['true', 'false'])}"]
        target = min(lines_in(folder / "run" / "metrics.jsonl") + 3, 60)
        # Its pipes close only when the ranks have gone too.
        process = subprocess.Popen(
            [bin_dir / "braid", "train", "job.toml", *options],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        try:
            wait_until(lambda target=target: lines_in(folder / "run" / "metrics.jsonl") >= target)
            time.sleep(chance.uniform(0, 0.02))
        finally:
            process.kill()
        assert process.communicate(timeout=30)[1] == b""
    train(job)
    assert_same_end(folder / "run", folder / "unbroken", 60)
    assert sorted(path.name for path in (folder / "run" / "checkpoints").iterdir())[-2:] == ["step-59", "step-60"]


def test_a_damaged_checkpoint_is_named_kept_and_passed_over_and_none_valid_stops_the_run(train, folder):
    train("--parallel.dp_shard 2 --checkpoint.keep 2")
    unbroken = curve(folder / "run")
    shard = "shard-00002-model-00001-of-00001.safetensors"
    file = folder / "run" / "checkpoints" / "step-12" / shard
    damaged = bytearray(file.read_bytes())
    damaged[-999] ^= 1
    file.write_bytes(damaged)
    assert train("--parallel.dp_shard 2 --checkpoint.keep 2").stderr.count("step-12 is damaged") == 1
    assert curve(folder / "run") == unbroken
    assert (file.parents[1] / "damaged-step-12" / shard).read_bytes() == damaged

    file.write_bytes(damaged[:-1])
    (file.parents[1] / "step-9" / shard).unlink()
    before = snapshot(folder / "run")
    assert train("--parallel.pp 2", status=2).stderr.count("no checkpoint in") == 1
    assert snapshot(folder / "run") == before


def test_a_finished_run_and_another_models_are_left_untouched(train, folder):
    train()
    before = snapshot(folder / "run")
    assert "step 12 already" in train().stdout
    assert "num_attention_heads 3, not 2" in train("--model.heads 2", status=2).stderr
    assert "model_type" in train("--model.architecture gpt2", status=2).stderr
    assert snapshot(folder / "run") == before
    assert "same token" in train("--training.steps 13 --training.seq_len 8 --job.allow_changes true").stdout
    assert len(curve(folder / "run")) == 13


def test_a_run_resumes_with_its_own_first_weights_and_tokenizer(braid, train, folder):
    train("--job.output source")
    for step in (3, 6):
        braid("export", f"source/checkpoints/step-{step}", f"at-{step}", status=0, cwd=folder)
    train("--model.path at-3")
    assert "other first weights" in train("--model.path at-6 --training.steps 13", status=2).stderr
    (folder / "other.json").write_text((folder / "at-3" / "tokenizer.json").read_text().replace('"a":97', '"a":256'))
    assert "another tokenizer" in train("--model.path at-3 --data.tokenizer other.json", status=2).stderr

    braid("prepare", "text", "--output", "tokens.npy", status=0, cwd=folder)
    train("--model.path at-3 --data.path tokens.npy --training.steps 14 --checkpoint.interval 0")
    assert "step-14" in braid("export", "run", "out", status=0, cwd=folder).stdout
    assert (folder / "out" / "tokenizer.json").exists()


@pytest.mark.parametrize("model", ["--model.kv_heads 1", "--model.tie_embeddings true", "--model.architecture gpt2"])
def test_transformers_loads_an_export_and_agrees_on_its_loss_and_its_text(braid, train, folder, model):
    train(f"{model} --parallel.pp 2 --parallel.tp 2 --validation.path text --validation.samples 7")
    braid("export", "run", "out", status=0, cwd=folder)
    exported, report = AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(folder / "out")
    rows = torch.tensor(tokenizer((folder / "text").read_text()).input_ids).unfold(0, 17, 16)[:7]
    loss = torch.nn.functional.cross_entropy(exported(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
    assert loss.item() == pytest.approx(read_metrics(folder / "run")[-1]["validation_loss"], abs=1e-5)

    greedy = exported.generate(
        torch.tensor([list(b"prep")]), do_sample=False, max_new_tokens=12, suppress_tokens=[256, 257, 258]
    )
    for source in ("run", "run/checkpoints/step-12", "out"):
        text = braid("generate", source, "--prompt=prep", "--temperature=0", "-n", 40, status=0, cwd=folder).stdout
        assert text.startswith(tokenizer.decode(greedy[0]))
    assert "exists already" in braid("export", "run", "out", status=2, cwd=folder).stderr


def test_sampling_follows_its_seed(braid, train, folder):
    train()
    texts = [braid("generate", folder / "run", f"--seed={seed}", status=0).stdout for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_pytorchs_reader_and_writer_and_a_cached_hub_name_give_the_same_model(braid, train, folder):
    train("--parallel.pp 2 --parallel.tp 2 --parallel.dp_shard 2")
    braid("export", "run", "out", status=0, cwd=folder)
    weights = load_file(folder / "out" / "model.safetensors")
    read = read_with_pytorch(folder / "run" / "checkpoints" / "step-12")
    assert all(read[name.removeprefix("model.")].equal(weight) for name, weight in weights.items())

    # PyTorch's writer, with each matrix in two shards.
    entry = folder / "hub" / "models--someone--tiny"
    files = entry / "snapshots" / "0abc"
    torch.multiprocessing.start_processes(write_shards, (weights, folder), nprocs=2, start_method="spawn")
    files.mkdir(parents=True)
    for file in [*(folder / "written").rglob("shard-*.safetensors"), folder / "out" / "config.json"]:
        (files / file.name).symlink_to(file)
    assert len(list(files.iterdir())) == 3
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text("0abc")

    braid(
        "export", "someone/tiny", "again", "--dtype=bf16", status=0, cwd=folder, env={"HF_HUB_CACHE": str(entry.parent)}
    )
    again = load_file(folder / "again" / "model.safetensors")
    torch.testing.assert_close(again, {name: weight.bfloat16() for name, weight in weights.items()}, rtol=0, atol=0)
    assert json.loads((folder / "again" / "config.json").read_text())["dtype"] == "bfloat16"


def write_shards(rank, weights, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {name: distribute_tensor(weight, mesh, [Shard(weight.dim() - 1)]) for name, weight in weights.items()}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "written"), save_distributed=True))
    dist.destroy_process_group()


def test_a_resumed_run_says_which_keys_have_changed(braid, small_job):
    braid(*small_job[1:], "--training.steps=1", "--checkpoint.interval=1", status=0)
    output = braid(
        *small_job[1:], "--training.steps=2", "--optimizer.lr=0.5", "--job.allow_changes=true", status=0
    ).stdout
    assert "Changed: optimizer.lr from 0.0008 to 0.5, training.steps from 1 to 2." in output
