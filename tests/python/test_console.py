"""What the commands do when their output cannot be written, and with names that would steer a terminal."""

import os
import subprocess

import pytest
from conftest import read_metrics

FULL_DISK = "braid: cannot write to standard output: No space left on device\n"
SCHEDULE = ["schedule", "1F1B", "--ranks=2", "--microbatches=4"]
SHORT_COMMANDS = [["keys"], ["--help"], ["train", "--help"], ["--version"], SCHEDULE, [*SCHEDULE, "--csv", "-"]]


def run_into(output, *command):
    process = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, timeout=120)
    return process.returncode, process.stderr


def assert_fails_for_its_output(output, *command):
    status, message = run_into(output, *command)
    assert status == 1, command
    (line,) = message.splitlines()
    assert line.startswith("braid: cannot write to standard output")


@pytest.fixture
def full_disk():
    with open("/dev/full", "wb") as device:
        yield device


@pytest.fixture
def pipe_without_reader():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("arguments", SHORT_COMMANDS, ids=" ".join)
def test_lost_output_is_a_failure_unless_its_reader_has_gone(bin_dir, full_disk, pipe_without_reader, arguments):
    assert run_into(full_disk, bin_dir / "braid", *arguments) == (1, FULL_DISK)
    assert run_into(pipe_without_reader, bin_dir / "braid", *arguments) == (0, "")


def test_a_result_for_a_closed_output_is_a_failure(bin_dir):
    status, message = run_into(None, "sh", "-c", '"$0" keys >&-', bin_dir / "braid")
    assert (status, message) == (1, "braid: cannot write to standard output: Bad file descriptor\n")


@pytest.mark.parametrize(
    ("before", "option"), [([], "--parallel.pp=2"), (["env", "RANK=0", "WORLD_SIZE=1"], "--parallel.pp=1")]
)
def test_a_job_finishes_and_saves_before_it_fails_for_its_output(small_job, tmp_path, full_disk, before, option):
    options = [option, "--training.steps=5", "--checkpoint.interval=5", "--job.max_restarts=2"]
    assert_fails_for_its_output(full_disk, *before, *small_job, *options)
    assert len(read_metrics(tmp_path / "run")) == 5
    assert (tmp_path / "run" / "checkpoints" / "step-5").is_dir()


def test_the_commands_around_a_job_fail_for_their_output(braid, small_job, tmp_path, full_disk):
    program, _, job = small_job
    braid("train", job, "--training.steps=1", "--checkpoint.interval=1", status=0)
    for arguments in (
        ["verify", job, "--parallel.pp=2", "--job.output", tmp_path / "verified"],
        ["report", tmp_path / "run"],
        ["export", tmp_path / "run", tmp_path / "model"],
        ["generate", tmp_path / "model", "--prompt=abc", "--tokens=3"],
    ):
        assert_fails_for_its_output(full_disk, program, *arguments)


def test_names_reach_the_terminal_escaped_and_ordinary_text_as_it_is(small_job):
    program, _, job = small_job
    name = b"caf\xc3\xa9\x1b[2J\xff\r"
    for arguments in (
        [name],
        ["keys", name],
        ["report", name],
        ["train", name + b".toml"],
        ["train", job, "--parallel.pp=2", "--data.path", name],
        ["launch", "-n", "1", "--", name],
    ):
        process = subprocess.run([program, *arguments], capture_output=True)
        assert process.returncode == 2
        assert r"café\x1b[2J\xff\x0d" in process.stderr.decode(), arguments
        assert b"\x1b" not in process.stderr
