"""Job files in both of torchtitan's generations."""

import math
import tomllib

import numpy as np
import pytest
from conftest import ROOT, read_metrics

OF_2024 = """
job = {dump_folder = "run", description = "old"}
model = {name = "llama3", flavor = "debugmodel", norm_type = "fused_rmsnorm", tokenizer_path = "gone.model"}
training = {batch_size = 2, seq_len = 8, warmup_steps = 2, steps = 6, data_parallel_degree = -1, fp8_linear = ""}
checkpoint = {enable_checkpoint = false, interval = 5}
"""
OF_2026 = """
job.dump_folder = "run"
model = {flavor = "debugmodel", hf_assets_path = "gone"}
lr_scheduler = {warmup_steps = 2, decay_ratio = 0.5, decay_type = "cosine", min_lr_factor = 0.1}
training = {local_batch_size = 3, seq_len = 8, steps = 10, dataset = "c4"}
parallelism = {data_parallel_shard_degree = -1, pipeline_parallel_schedule = "Interleaved1F1B"}
compile = {enable = true, components = ["model"]}
quantize.linear.float8.filter_fqns = ["output"]
"""


@pytest.fixture
def train(braid, tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(2048, size=5000))

    def run(text, options="", status=0, before=()):
        (tmp_path / "titan.toml").write_text(text)
        command = ["train", "titan.toml", "--data.path=tokens.npy", *options.split()]
        return braid(*before, *command, cwd=tmp_path, status=status)

    return run


def resolved(folder):
    return tomllib.loads((folder / "run" / "resolved.toml").read_text())


def rates(folder):
    return [step["lr"] / 8e-4 for step in read_metrics(folder / "run")]


def test_a_file_of_2024(train, tmp_path):
    (notice,) = train(OF_2024).stderr.splitlines()
    assert notice.endswith("no bearing here: job.description")
    assert rates(tmp_path) == pytest.approx([1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4])
    job = resolved(tmp_path)
    assert (job["model"]["layers"], job["training"]["dtype"], job["checkpoint"]["interval"]) == (2, "float32", 0)
    assert job["optimizer"]["decay_vectors"]


def test_a_file_of_2026_with_options_of_both_generations(train, tmp_path):
    options = (
        "--experimental.pipeline_parallel_degree 3 --experimental.pipeline_parallel_split_points layers.2,layers.4"
    )
    process = train(OF_2026, options + " --training.tensor_parallel_degree 2 --checkpoint.enable --compile.no-enable")
    assert "pp 3 x dp_replicate 1 x dp_shard 1 x tp 2; Interleaved1F1B, cut before layers.2,layers.4" in process.stdout
    (notice,) = process.stderr.splitlines()
    assert all(key in notice for key in ("compile.enable", "quantize.linear.float8.filter_fqns", "training.dataset"))
    falling = [0.1 + 0.9 * (1 + math.cos(math.pi * k / 5)) / 2 for k in range(5)]
    assert rates(tmp_path) == pytest.approx([0.5, 1, 1, 1, 1, *falling])
    assert (tmp_path / "run" / "checkpoints" / "step-10").exists()


def test_the_remaining_ranks_are_the_launchers_and_each_has_a_local_batch(train, bin_dir, tmp_path):
    train(OF_2026, "--training.steps 1", before=["launch", "-n", 2, "--", bin_dir / "braid"])
    job = resolved(tmp_path)
    assert (job["parallel"]["dp_shard"], job["training"]["global_batch"], job["training"]["dtype"]) == (
        2,
        6,
        "bfloat16",
    )


def test_a_plan_keeps_its_options_and_the_dtype_that_it_planned_for(train, tmp_path):
    options = "--parallel.auto 2 --activation-checkpoint.mode full --training.seq-len 4 --training.steps 1"
    train(OF_2024, f"{options} --plan.hardware {ROOT}/configs/hardware/h100.toml")
    training = resolved(tmp_path)["training"]
    assert [training[key] for key in ("recompute", "seq_len", "dtype", "global_batch")] == ["full", 4, "bfloat16", 4]


def test_options_that_need_checkpoints_say_so_without_them(train, tmp_path):
    options = "--checkpoint.no-enable --checkpoint.interval 1 --checkpoint.initial_load_path gone --training.steps 1"
    notices = train(OF_2026, options).stderr
    assert "loaded only with checkpoint.enable" in notices
    assert "no bearing here: checkpoint.interval" in notices
    assert not list((tmp_path / "run").glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (OF_2024.replace('"fused_rmsnorm"', '"layernorm"'), "", ["titan.toml:3", "model.norm_type", "rmsnorm"]),
        (OF_2026, "--model.converters float8", ["model.converters", "would change the result"]),
        (OF_2026, "--parallelism.context_parallel_degree 2", ["context_parallel_degree", "set it to 1"]),
        (OF_2026, "--data.path titan.toml", ["gone", "--data.tokenizer"]),
        (OF_2026 + "optimizer.lrr = 1", "", ["titan.toml:9", "optimizer.lr"]),
        (OF_2024, "--training.tensor_paralel_degree 2", ["did you mean 'training.tensor_parallel_degree'"]),
        (OF_2026, "--parallelism.pipeline-parallel-schedule 1F2B", ["1F2B", "1F1B"]),
        ("model.dim = 8", "--activation_checkpoint.mode full", ["the job file is braid's"]),
    ],
)
def test_what_would_change_the_result_is_refused(train, text, options, words):
    (line,) = train(text, options, status=2).stderr.splitlines()
    assert all(word in line for word in words), line
