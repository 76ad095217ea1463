"""A job of real processes with every axis above 1, beside the same job in one process."""

import pytest
from conftest import ROOT, read_metrics

JOB = f"""
model = {{architecture = "olmoe", dim = 24, layers = 2, heads = 4, experts = 5, active_experts = 2, expert_ffn = 14}}
data.path = "{ROOT}/README.md"
training = {{steps = 4, seq_len = 13, global_batch = 5}}
optimizer.lr = 0.01
parallel = {{timeout = 120, threads = 1}}
"""
FIVE_AXES = [f"--parallel.{axis}=2" for axis in ("pp", "dp_shard", "cp", "tp", "ep")]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


def test_a_run_on_five_axes_resumes_with_other_degrees_and_follows_one_process(braid, job, tmp_path):
    braid("train", job, f"--job.output={tmp_path}/alone", status=0)
    spread = ["train", job, f"--job.output={tmp_path}/spread"]
    output = braid(*spread, *FIVE_AXES, "--training.steps=2", status=0, timeout=240).stdout
    assert "16 ranks: pp 2 x dp_replicate 1 x dp_shard 2 x cp 2 x tp 2, ep 2" in output
    braid(*spread, "--parallel.cp=3", "--parallel.ep=3", "--parallel.backend=gloo", status=0)

    for ours, alone in zip(read_metrics(tmp_path / "spread"), read_metrics(tmp_path / "alone"), strict=True):
        for name in ("loss", "balance_loss", "grad_norm"):
            assert ours[name] == pytest.approx(alone[name], rel=1e-4), name


def test_an_impossible_mix_is_refused_once_and_leaves_no_run(braid, job, tmp_path):
    refusal = braid("train", job, f"--job.output={tmp_path}/run", "--parallel.dp_shard=3", "--parallel.ep=2", status=2)
    assert refusal.stderr.count("3 x 1 = 3") == 1
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
