"""Fixtures for the tests that run braid's programs as a user would."""

import json
import os
import random
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from chaos.hosts import Hosts, obstacle
from chaos.jobs import Job
from chaos.jobs import wait_until as wait_until

pytest.register_assert_rewrite("hub_setup")  # the tests import this plugin before pytest loads it

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.environ.get("BRAID_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session", autouse=True)
def offline():
    """A missing path may look like a model's name, for which braid would ask the real hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(metrics):
    return [step["loss"] for step in metrics]


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lines_in(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


@pytest.fixture(scope="session")
def bin_dir():
    """The folder of the built programs."""
    return Path(os.environ.get("BRAID_BIN_DIR", ROOT / "build" / "bin")).resolve()


@pytest.fixture(scope="session")
def braid(bin_dir):
    """braid(*args) runs the program to its end and returns the completed process, with its output as text.

    With `status`, any other exit status fails the test and shows the output. `env` adds to the environment.
    """

    def run(*args, status=None, timeout=120, cwd=None, env=None):
        process = subprocess.run(
            [bin_dir / "braid", *map(str, args)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            cwd=cwd,
            env=os.environ | (env or {}),
        )
        assert status in (None, process.returncode), f"status {process.returncode}\n{process.stdout}{process.stderr}"
        return process

    return run


@pytest.fixture
def small_job(bin_dir, tmp_path):
    """The command that trains a very small Llama into tmp_path/run."""
    (tmp_path / "text").write_text("".join(random.Random(0).choices("abcdefgh ", k=20_000)))
    (tmp_path / "job.toml").write_text(
        """
        job = {output = "run", device = "cpu"}
        model = {dim = 16, layers = 2, heads = 4}
        data.path = "text"
        training = {seq_len = 8, global_batch = 4}
        parallel.timeout = 60
        """
    )
    return [bin_dir / "braid", "train", tmp_path / "job.toml"]


@pytest.fixture
def run_job(braid, small_job, tmp_path):
    """run_job(options) runs the small job, for 4 steps unless told otherwise, and returns the completed process."""

    def run(options="", status=0, command="train", **settings):
        arguments = [command, "job.toml", "--training.steps=4", *options.split()]
        return braid(*arguments, status=status, cwd=tmp_path, **settings)

    return run


@pytest.fixture
def start_job(small_job, tmp_path):
    """start_job(*options) starts the small job without an end, and returns it after a few steps."""
    with ExitStack() as stack:

        def start(*options):
            job = stack.enter_context(Job([*small_job, "--training.steps=1000000", *options]))
            wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > 2 or not job.running())
            assert job.running(), job.stderr
            return job

        yield start


@pytest.fixture(scope="module")
def hosts():
    if obstacle():
        pytest.skip(obstacle())
    with Hosts(3) as made:
        yield made


@pytest.fixture
def assert_trains_alike(braid, small_job, tmp_path):
    """Checks the run's losses against one process's."""

    def check(*options):
        found = losses(read_metrics(tmp_path / "run"))
        braid(*small_job[1:], *options, "--job.output", tmp_path / "alone", "--training.steps", len(found), status=0)
        assert found == pytest.approx(losses(read_metrics(tmp_path / "alone")), abs=1e-5, rel=0)

    return check
