"""Fixtures for the tests that run braid's programs as a user would."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(metrics):
    return [step["loss"] for step in metrics]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def lines_in(file):
    return file.read_text().count("\n") if file.exists() else 0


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
