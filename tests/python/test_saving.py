"""A job's work is saved: by default, when it is stopped, and when it fails between two steps."""

import os
import signal

import numpy as np
import pytest
from conftest import lines_in, losses, read_metrics, saved_steps, wait_until

from chaos.hosts import obstacle
from chaos.jobs import Job


def test_a_job_saves_after_its_last_step_unless_told_not_to(braid, run_job, tmp_path):
    assert "step-4" in run_job().stdout
    assert saved_steps(tmp_path / "run") == [4]
    braid("export", tmp_path / "run", tmp_path / "out", status=0)
    assert "will not be saved" in run_job("--job.output none --checkpoint.interval 0").stdout
    assert saved_steps(tmp_path / "none") == []


def test_the_clock_saves_on_all_ranks_and_a_restart_resumes_from_there(start_job, tmp_path):
    job = start_job("--parallel.pp=2", "--checkpoint.minutes=0.005", "--job.max_restarts=1")
    wait_until(lambda: saved_steps(tmp_path / "run"))
    job.ranks()[1].kill()
    wait_until(lambda: "Resuming from the checkpoint" in job.stdout)
    assert not (tmp_path / "run" / "earlier-1").exists()


@pytest.mark.parametrize("layout", [[], ["--parallel.dp_shard=2"]])
def test_a_signal_cuts_a_validation_short_and_takes_no_further_step(small_job, tmp_path, layout):
    np.save(tmp_path / "endless.npy", np.zeros(50_000_000, np.uint8))
    options = ["--validation.path", tmp_path / "endless.npy", "--validation.samples=1e9", "--validation.interval=2"]
    with Job([*small_job, *options, *layout]) as job:
        wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") == 1)
        job.starters[0].send_signal(signal.SIGTERM)
        assert job.wait() == [0]
    metrics = read_metrics(tmp_path / "run")
    assert len(metrics) <= 2
    assert "validation_loss" not in metrics[-1]
    assert saved_steps(tmp_path / "run") == [len(metrics)]


@pytest.mark.parametrize("damage", ["truncate", "overwrite"])
def test_data_that_changes_under_a_job_is_named_and_the_work_is_saved(run_job, start_job, tmp_path, damage):
    file = tmp_path / "tokens.npy"
    np.save(file, np.random.default_rng(0).integers(0, 256, 50_000, np.uint8))
    contents, before = file.read_bytes(), file.stat()
    job = start_job("--data.path", file, "--parallel.dp_shard=2")
    with file.open("r+b") as opened:
        opened.truncate(200) if damage == "truncate" else opened.write(contents[:128] + contents[:127:-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job.wait() == [1]
    steps = len(read_metrics(tmp_path / "run"))
    (line,) = job.stderr.splitlines()
    assert "tokens.npy" in line
    assert f"saved at step {steps}" in line

    file.write_bytes(contents)
    for output in ("run", "unbroken"):
        run_job(f"--data.path tokens.npy --parallel.dp_shard 2 --training.steps {steps + 2} --job.output {output}")
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "unbroken"))


def test_a_log_that_cannot_be_written_is_named_and_the_work_is_saved(start_job, tmp_path):
    job = start_job("--parallel.pp=2")
    (tmp_path / "full").symlink_to("/dev/full")
    (tmp_path / "full").rename(tmp_path / "run" / "metrics.jsonl")
    assert job.wait() == [1]
    (line,) = job.stderr.splitlines()
    assert "metrics.jsonl': No space left" in line
    assert f"saved at step {saved_steps(tmp_path / 'run')[0]}" in line


@pytest.mark.parametrize("in_file", ["", "checkpoint.keep = 2"])
def test_checkpoints_that_were_to_be_kept_outlive_a_resume_without_that_option(run_job, tmp_path, in_file):
    with (tmp_path / "job.toml").open("a") as job:
        job.write(in_file)
    run_job("--checkpoint.interval 1 --checkpoint.keep 0")
    for steps in (5, 6):
        assert "checkpoint.keep = 0" in run_job(f"--training.steps {steps}").stderr
    assert saved_steps(tmp_path / "run") == [1, 2, 3, 4, 5, 6]
    run_job("--training.steps 7 --checkpoint.keep 2")
    assert saved_steps(tmp_path / "run") == [6, 7]


@pytest.mark.parametrize("layout", ["", "--parallel.pp 2 --parallel.dp_shard 2"])
def test_a_step_without_targets_has_no_loss_and_moves_nothing(braid, run_job, tmp_path, layout):
    # The second of three steps has only masked targets.
    tokens = np.random.default_rng(0).integers(0, 256, 3 * 32 + 1)
    np.save(tmp_path / "all.npy", tokens)
    np.save(tmp_path / "all.mask.npy", np.array([1] * 33 + [0] * 32 + [1] * 32, np.uint8))
    options = "--data.path all.npy --data.shuffle false --training.steps 3 --checkpoint.interval 1 --checkpoint.keep 0"
    process = run_job(f"{options} {layout}")
    assert "step 2 has only prompts" in process.stderr
    assert "1 of 3 steps had no target" in process.stdout
    assert [loss is None for loss in losses(read_metrics(tmp_path / "run"))] == [False, True, False]
    weights = []
    for step in (1, 2, 3):
        braid("export", f"run/checkpoints/step-{step}", f"at-{step}", status=0, cwd=tmp_path)
        weights.append((tmp_path / f"at-{step}" / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]
    braid("report", tmp_path / "run", status=0)


def test_the_state_before_a_divergence_is_saved_where_no_job_resumes_from_by_itself(run_job, tmp_path):
    (line,) = run_job("--optimizer.lr 1e30 --parallel.dp_shard 2", status=1).stderr.splitlines()
    steps = len(read_metrics(tmp_path / "run"))
    (saved,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert saved.name == f"before-divergence-{steps}"
    assert str(saved) in line
    saved.rename(saved.with_name(f"step-{steps}"))
    process = run_job("--optimizer.lr 1e30", status=1)
    assert f"checkpoint of step {steps}" in process.stdout
    assert f"step {steps + 1} has a loss" in process.stderr


def test_a_finished_run_catches_up_on_its_last_validation(run_job, tmp_path):
    run_job("--validation.path job.toml --job.output unbroken")
    run_job()
    assert "validation  loss" in run_job("--validation.path job.toml").stdout
    assert "validation  loss" not in run_job("--validation.path job.toml").stdout
    ours, expected = (read_metrics(tmp_path / run)[-1]["validation_loss"] for run in ("run", "unbroken"))
    assert ours == expected


def test_an_old_checkpoint_that_cannot_be_removed_is_a_warning(run_job, small_job, tmp_path):
    if obstacle():
        pytest.skip(obstacle())
    run_job("--training.steps=1")
    pinned = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" "$0" && exec "$@"']
    options = ["--training.steps=5", "--checkpoint.interval=1", "--checkpoint.keep=1"]
    with Job([*pinned, tmp_path / "run/checkpoints/step-1/manifest.json", *small_job, *options]) as job:
        assert job.wait() == [0], job.stderr
        (warning,) = job.stderr.splitlines()
    assert "could not be removed" in warning
    assert saved_steps(tmp_path / "run") == [5]
    run_job("--training.steps=6 --checkpoint.keep=1")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-6"]
