"""A job runs within the limits that `ulimit` sets, or fails with one line that names the limit."""

import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from conftest import lines_in, wait_until

from chaos.jobs import Job

SHORT = ["--training.steps=2", "--checkpoint.interval=2", "--parallel.threads=1"]
MB = 1 << 20


def limited(limit, *command):
    return subprocess.run(["prlimit", limit, *command], capture_output=True, text=True, timeout=120)


def the_message(process):
    assert process.returncode in (1, 2), process.stderr
    (line,) = process.stderr.splitlines()
    return line


@pytest.fixture
def memory_at_start(small_job, tmp_path):
    """What the program has mapped before it does anything, which depends on the LibTorch. A launcher has no more."""
    with Job([*small_job, "--training.steps=1000000", "--job.output", tmp_path / "measured"]) as job:
        wait_until(lambda: lines_in(tmp_path / "measured" / "metrics.jsonl"))
        memory = psutil.Process(job.starters[0].pid).memory_info()
    if memory.vms > 1 << 40:
        pytest.skip("a sanitizer reserves terabytes")
    return {"as": memory.vms, "data": memory.data}


@pytest.mark.parametrize(("resource", "option"), [("as", "-v"), ("data", "-d")])
def test_a_limit_on_memory(small_job, tmp_path, memory_at_start, resource, option):
    limit = f"--{resource}={memory_at_start[resource] + 500 * MB}"
    process = limited(limit, *small_job, *SHORT, "--model.dim=64", "--parallel.dp_shard=2")
    assert process.returncode == 0, process.stderr
    too_large = ["--model.dim=1024", "--model.layers=8", "--job.output", tmp_path / "large"]
    line = the_message(limited(limit, *small_job, *SHORT, *too_large))
    assert "out of memory" in line
    assert f"MB (ulimit {option})" in line


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_soft_limit_on_open_files_is_raised_and_a_hard_one_is_named(small_job, backend):
    job = [*small_job, *SHORT, "--parallel.dp_shard=2", "--parallel.pp=2", f"--parallel.backend={backend}"]
    for files in (8, 24):
        line = the_message(limited(f"--nofile={files}", *job))
        assert f"the limit on open files is {files} (ulimit -n)" in line
    assert limited("--nofile=16:1024", *job).returncode == 0


@pytest.mark.parametrize("layout", [[], ["--parallel.dp_shard=2"]])
def test_a_file_past_the_limit_is_named_with_it(small_job, tmp_path, layout):
    line = the_message(limited(f"--fsize={MB // 4}", *small_job, *SHORT, "--model.dim=128", *layout))
    assert str(tmp_path / "run" / "checkpoints") in line
    assert "262144 bytes (ulimit -f)" in line


def test_a_limit_on_threads_is_named(small_job):
    # The limit binds only a real user other than root, and counts all threads of that user.
    user, others = [], 0
    if os.getuid() == 0:
        user = ["setpriv", "--ruid=54321", "--bounding-set=-sys_admin,-sys_resource"]
    else:
        threads = Path("/proc").glob("[0-9]*/task/*")
        others = sum(thread.exists() and thread.stat().st_uid == os.getuid() for thread in threads)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        options = ["--parallel.threads=500", f"--job.output={folder}"]
        line = the_message(limited(f"--nproc={others + 50}", *user, *small_job, *options))
    assert "cannot start" in line
    assert "(ulimit -u)" in line
