"""Every way of stopping a job that can be caught saves its work, and suspending it does no harm."""

import os
import pty
import select
import shlex
import signal
import socket
import subprocess
import termios
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from conftest import lines_in, read_metrics, wait_until

from chaos.jobs import Job

TWO_RANKS = ["--parallel.pp=2"]
LONG_STEPS = ["--model.dim=128", "--training.seq_len=256", "--training.global_batch=8"]
# How a job is started: by braid's launcher, as a rank without one, and as a rank that restarts itself.
AS_RANK = ["env", "RANK=0", "WORLD_SIZE=1"]
STARTS = pytest.mark.parametrize(
    ("before", "options"),
    [([], TWO_RANKS), (AS_RANK, []), (AS_RANK, ["--job.max_restarts=1"])],
    ids=["launcher", "by hand", "supervised"],
)


class Run:
    def __init__(self, command, folder):
        self.command = [*command, "--training.steps=1000000"]
        self.folder = folder
        self.jobs = ExitStack()

    def start(self, *options, before=(), output=None):
        return self.jobs.enter_context(Job([*before, *self.command, *options], output=output))

    def advance(self, job, steps=2):
        wanted = lines_in(self.folder / "metrics.jsonl") + steps
        wait_until(lambda: lines_in(self.folder / "metrics.jsonl") >= wanted or not job.running(), 120)
        assert job.running(), job.stderr
        return job

    def assert_saved(self, job):
        assert job.wait() == [0], job.stderr
        assert (self.folder / "checkpoints" / f"step-{len(read_metrics(self.folder))}").is_dir()


@pytest.fixture
def run(small_job, tmp_path):
    made = Run(small_job, tmp_path / "run")
    with made.jobs:
        yield made


def free_place():
    """What to put before "RANK=N" and a command, to start one of two ranks by hand."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={probe.getsockname()[1]}"]


@STARTS
def test_ctrl_c_through_tee_saves(run, tmp_path, before, options):
    pipeline = f'trap : INT; "$@" 2>&1 | tee {shlex.quote(str(tmp_path / "log"))}; exit ${{PIPESTATUS[0]}}'
    job = run.advance(run.start(*options, before=["setsid", "bash", "-c", pipeline, "bash", *before]))
    os.killpg(job.starters[0].pid, signal.SIGINT)
    run.assert_saved(job)


@STARTS
def test_a_terminal_that_hangs_up_saves(run, before, options):
    screen, terminal = pty.openpty()
    own_terminal = ["sh", "-c", 'exec setsid --ctty "$@" <&1', "sh"]
    job = run.advance(run.start(*options, before=[*own_terminal, *before], output=terminal))
    os.close(terminal)
    os.close(screen)
    job.starters[0].send_signal(signal.SIGHUP)  # As its shell does too.
    run.assert_saved(job)


@pytest.mark.parametrize("redirection", ["| head -1", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_output_neither_ends_a_job_nor_spoils_its_files(run, redirection):
    shell = ["bash", "-c", f'"$@" {redirection}; exit ${{PIPESTATUS[0]}}', "bash"]
    job = run.start(*TWO_RANKS, "--training.steps=40", "--checkpoint.interval=40", before=shell)
    run.assert_saved(job)
    assert [step["step"] for step in read_metrics(run.folder)] == list(range(1, 41))
    assert job.stderr == ""


def test_a_terminal_that_takes_no_output_does_not_hold_a_job_up(run):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        termios.tcflow(terminal, termios.TCOOFF)  # Ctrl-S
        job = run.advance(run.start(*TWO_RANKS, output=terminal))
        job.starters[0].terminate()
        wait_until(lambda: list(run.folder.glob("checkpoints/step-*")))
        termios.tcflow(terminal, termios.TCOON)
        text = b""
        while b"checkpoint of step" not in text:
            assert select.select([shown], [], [], 60)[0]
            text += shown.read(4096)
        assert b"parameters" in text
        run.assert_saved(job)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR2", "SIGALRM", "SIGPWR", "SIGRTMIN"])
def test_each_signal_that_would_end_a_job_saves_it_however_often_it_comes(run, name):
    job = run.advance(run.start(*TWO_RANKS, before=["env", "--default-signal"]))
    for _ in range(2):
        job.send_to_all(getattr(signal, name))
    run.assert_saved(job)


def test_a_job_under_nohup_continues(run):
    job = run.advance(run.start(*TWO_RANKS, before=["nohup"]))
    job.send_to_all(signal.SIGHUP)
    run.advance(job, steps=20).starters[0].terminate()
    run.assert_saved(job)


@STARTS
def test_one_ctrl_c_that_arrives_twice_counts_once(run, before, options):
    job = run.advance(run.start(*options, *LONG_STEPS, before=before), steps=1)
    starter = job.starters[0]
    # A wrapper passes on what every process has been sent, and so does braid's launcher.
    with subprocess.Popen(["sh", "-c", f"read line; kill -INT {starter.pid}"], stdin=subprocess.PIPE):
        job.send_to_all(signal.SIGINT)
    run.assert_saved(job)


def test_ctrl_c_after_sigterm_is_only_the_first(run):
    job = run.advance(run.start(*LONG_STEPS), steps=1)
    job.starters[0].terminate()
    time.sleep(0.01)
    job.starters[0].send_signal(signal.SIGINT)
    run.assert_saved(job)


def test_a_second_ctrl_c_ends_a_rank_that_has_no_launcher(run):
    place = free_place()
    job, other = (run.start(*TWO_RANKS, before=[*place, f"RANK={rank}"]) for rank in range(2))
    run.advance(job)
    other.send_to_all(signal.SIGSTOP)  # So that the step never ends.
    for _ in range(2):
        assert job.running()
        job.starters[0].send_signal(signal.SIGINT)
        time.sleep(0.5)
    assert job.wait(10) == [-signal.SIGINT]


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_during_start_up_ends_the_job_without_an_error(run, name):
    number = getattr(signal, name)
    # The rank waits for a rank 0 that never comes.
    job = run.start(*TWO_RANKS, "--job.max_restarts=1", before=[*free_place(), "RANK=1"])
    wait_until(job.starters[0].children)
    job.starters[0].send_signal(number)
    assert job.wait(20) == [128 + number]
    assert "rank" not in job.stderr


def test_a_job_saves_before_its_cpu_time_is_up(run):
    job = run.start("--parallel.threads=1", before=["prlimit", "--cpu=3"])
    run.assert_saved(job)
    assert "ulimit -t" in job.stderr


@pytest.mark.parametrize(("backend", "ctrl_z", "seconds"), [("shm", True, 4), ("gloo", False, 8)])
def test_time_spent_suspended_counts_against_no_timeout(run, backend, ctrl_z, seconds):
    job = run.advance(run.start(*TWO_RANKS, "--parallel.timeout=2", f"--parallel.backend={backend}"))
    first, second = job.ranks()
    # So that the first is suspended in the middle of a wait, and is still in it after it has been continued.
    second.suspend()
    time.sleep(0.2)
    job.starters[0].send_signal(signal.SIGTSTP) if ctrl_z else job.send_to_all(signal.SIGSTOP)
    wait_until(lambda: first.status() == psutil.STATUS_STOPPED)
    time.sleep(seconds)
    first.resume()
    time.sleep(0.2)
    job.send_to_all(signal.SIGCONT)
    run.advance(job).starters[0].terminate()
    run.assert_saved(job)


def has_connected(process):
    with suppress(psutil.Error):
        return any(connection.status == "ESTABLISHED" for connection in process.net_connections())


def test_time_spent_suspended_at_the_rendezvous_does_not_count_either(run):
    place = free_place()
    first = run.start(*TWO_RANKS, "--parallel.timeout=4", before=[*place, "RANK=0"])
    wait_until(lambda: has_connected(first.starters[0]))
    first.send_to_all(signal.SIGSTOP)
    time.sleep(5)
    first.send_to_all(signal.SIGCONT)
    second = run.start(*TWO_RANKS, "--parallel.timeout=4", before=[*place, "RANK=1"])
    run.advance(first).starters[0].terminate()
    run.assert_saved(first)
    run.assert_saved(second)


def test_a_rank_0_that_is_stopped_at_the_rendezvous_is_named(run):
    place = free_place()
    first = run.start(*TWO_RANKS, before=[*place, "RANK=0"])
    wait_until(lambda: has_connected(first.starters[0]))
    first.send_to_all(signal.SIGSTOP)
    second = run.start(*TWO_RANKS, "--parallel.timeout=1", before=[*place, "RANK=1"])
    assert second.wait() == [1]
    assert "rank 1 timed out after 1 s waiting for rank 0" in second.stderr
