"""What earlier releases stored opens in this one. tests/stored/README.md describes the files."""

import shutil

import pytest
from conftest import ROOT, read_metrics, saved_steps, snapshot

JOBS = pytest.mark.parametrize("name", ["tokens", "fraction", "pretrained"])


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "elsewhere", copy_function=shutil.copy)


def assert_same_run(ours, theirs):
    assert len(ours) == len(theirs) == 6
    for step, expected in zip(ours, theirs, strict=True):
        for key in {"step", "loss", "grad_norm", "lr", "validation_loss"} & set(expected):
            assert step[key] == pytest.approx(expected[key], rel=1e-5), (key, step["step"])


@JOBS
@pytest.mark.parametrize("lost", [None, "tokens", "resolved.toml"])
def test_a_run_resumes_in_another_folder_with_the_losses_that_it_would_have_had(braid, stored, name, lost):
    run = stored / "runs" / name
    expected = read_metrics(run)
    if lost and (run / lost).exists():
        shutil.move(run / lost, stored / "lost")
    # The second start resumes a checkpoint of today's, which must remember how the run began.
    options = ["--checkpoint.interval=1", "--checkpoint.keep=0"]
    assert "checkpoint of step 3" in braid("train", stored / f"{name}.toml", *options, status=0).stdout
    assert_same_run(read_metrics(run), expected)
    for step in (5, 6):
        shutil.rmtree(run / "checkpoints" / f"step-{step}")
    assert "checkpoint of step 4" in braid("train", stored / f"{name}.toml", "--parallel.pp=2", status=0).stdout
    assert_same_run(read_metrics(run), expected)
    assert saved_steps(run) == [3, 4, 6]


@JOBS
def test_another_job_is_refused_there(braid, stored, name):
    before = snapshot(stored / "runs")
    options = [
        "--optimizer.lr=0.02",
        "--data.path",
        stored / "data" / "text.txt",
        "--data.tokenizer",
        stored / "bpe.json",
    ]
    line = braid("train", stored / f"{name}.toml", *options, status=2).stderr
    assert "optimizer.lr from 0.01 to 0.02" in line
    assert "data.path" in line
    assert snapshot(stored / "runs") == before


@JOBS
def test_a_checkpoint_exports_reports_and_begins_a_new_run(braid, stored, name):
    run = stored / "runs" / name
    braid("export", run, stored / "out", status=0)
    braid("report", run, status=0)
    braid("train", stored / "tokens.toml", "--model.path", run, "--job.output", stored / "new", status=0)
