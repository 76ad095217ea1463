"""What a job says and leaves when a rank dies, stalls or disagrees, or when it is told to stop."""

import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from conftest import lines_in, losses, read_metrics, wait_until
from safetensors.numpy import load_file, save_file

from chaos.hosts import obstacle
from chaos.jobs import Job

BACKENDS = pytest.mark.parametrize("backend", ["shm", "gloo"])
FOUR_RANKS = ["--parallel.pp=2", "--parallel.dp_shard=2"]


@pytest.fixture
def running(small_job, tmp_path):
    """running(*options) starts a long job, and returns it after a few steps."""
    with ExitStack() as stack:

        def start(*options, before=()):
            job = stack.enter_context(Job([*before, *small_job, "--training.steps=1000000", *options]))
            wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > 2 or not job.running())
            assert job.running(), job.stderr
            return job

        yield start


@pytest.fixture
def pretend(tmp_path):
    """pretend(path, files) returns what to put before a command to show it a file, or a folder of files, at `path`.

    The kernel's limits and counters are played this way, because a real out-of-memory kill can take a sandbox with it.
    """
    if obstacle():
        pytest.skip(obstacle())

    def mount(path, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        script = 'mount --bind "$0" "$1" && shift && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, tmp_path / Path(path).name, path]

    return mount


@BACKENDS
def test_a_job_listens_on_loopback_and_a_killed_launcher_leaves_nothing(running, backend):
    job = running(*FOUR_RANKS, f"--parallel.backend={backend}")
    assert len(job.ranks()) == 4
    assert {c.laddr.ip for rank in job.ranks() for c in rank.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    job.starters[0].kill()
    assert job.wait(5) == [-signal.SIGKILL]


@BACKENDS
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_job_with_one_message(running, backend, victim):
    job = running(*FOUR_RANKS, f"--parallel.backend={backend}")
    time.sleep(0.3)
    job.ranks()[victim].kill()
    assert job.wait(5) == [1]
    (line,) = job.stderr.splitlines()
    assert line.startswith(f"braid: rank {victim} was ended by signal 9")
    assert re.search(rf"on host '{socket.gethostname()}', in step \d+.* had last begun \w+ #\d+ of group", line)


@pytest.mark.parametrize(("backend", "victim"), [("shm", 3), ("gloo", 0)])
def test_ranks_sleep_while_they_wait_for_a_stopped_one_and_then_name_it(running, backend, victim):
    job = running(*FOUR_RANKS, "--parallel.timeout=5", f"--parallel.backend={backend}")
    ranks = job.ranks()
    ranks[victim].send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    used = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(1.5)
    assert all(sum(rank.cpu_times()[:2]) - before < 0.15 for rank, before in zip(ranks, used, strict=True))
    assert job.wait(8) == [1]
    (line,) = job.stderr.splitlines()
    assert f"rank {victim} stalled or got cut off, and the job timed out after 5 s" in line
    assert re.search(r"Waiting: rank \d.* in \w+ #\d+ of group '\S+' \(step \d+", line)


@BACKENDS
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("stall", ["rank 1 has stalled", "rank 0 for rank 1 in all_reduce #", "step 7"]),
        ("kind", ["ranks disagree", "rank 1", "broadcast", "all_reduce", "step 7"]),
        ("size", ["ranks disagree", "rank 1", "20 bytes", "16 bytes", "step 7"]),
        ("order", ["wait for each other", "barrier #1 of group 'other'", "step 7"]),
        ("throw", ["rank 1: the disk is on fire", "step 7"]),
        ("leave", ["rank 1 has ended", "step 7"]),
    ],
)
def test_a_rank_that_goes_wrong_is_named_with_the_operation_and_the_step(braid, bin_dir, backend, fault, words):
    process = braid("launch", "-n", 3, "--", bin_dir / "faulty_rank", backend, fault, status=1, timeout=30)
    (line,) = process.stderr.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ('set -- "$@" --optimizer.lr=0.5', ["optimizer.lr", "0.5 on rank 1"]),
        ('set -- "$@" --data.path="$3"', ["data.path", "on rank 1"]),
        ("export WORLD_SIZE=3", ["WORLD_SIZE"]),
    ],
)
def test_ranks_that_disagree_on_the_job_are_refused(braid, small_job, change, words):
    script = f'if [ "$RANK" = 1 ]; then {change}; fi; exec "$@"'
    process = braid("launch", "-n", 2, "--", "sh", "-c", script, "sh", *small_job, "--parallel.pp=2", status=2)
    (line,) = process.stderr.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.parametrize("layout", [[], ["--parallel.dp_shard=2"]])
def test_an_out_of_memory_kill_is_called_that(running, pretend, tmp_path, layout):
    job = running(*layout, before=pretend("/proc/vmstat", {"vmstat": "oom_kill 4\n"}))
    with (tmp_path / "vmstat").open("r+") as counters:
        counters.write("oom_kill 5\n")
    job.ranks()[-1].kill()
    assert job.wait(5) == [1]
    (line,) = job.stderr.splitlines()
    assert "was killed because its host ran out of memory" in line


@BACKENDS
def test_it_runs_with_a_tiny_dev_shm_and_a_cpu_quota_below_the_cores(pretend, running, backend):
    files = {"cpu.max": "100000 100000", "cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}
    quota = pretend("/sys/fs/cgroup", {f"cgroup/{name}": text for name, text in files.items()})
    tiny_shm = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m shm /dev/shm && exec "$@"', "sh"]
    job = running("--parallel.dp_shard=2", "--model.dim=512", f"--parallel.backend={backend}", before=quota + tiny_shm)
    assert "1 thread a rank" in job.stdout
    job.starters[0].terminate()
    assert job.wait() == [0]


@pytest.mark.parametrize(
    ("number", "layout", "to_rank"),
    [(signal.SIGTERM, FOUR_RANKS, False), (signal.SIGINT, [], False), (signal.SIGUSR1, FOUR_RANKS, True)],
)
def test_a_signal_saves_at_the_end_of_the_step(braid, running, small_job, tmp_path, number, layout, to_rank):
    job = running(*layout)
    (job.ranks()[3] if to_rank else job.starters[0]).send_signal(number)
    assert job.wait() == [0]
    step = len(read_metrics(tmp_path / "run"))
    assert f"checkpoint of step {step}." in job.stdout
    for output in ("run", "unbroken"):
        braid(*small_job[1:], *layout, "--job.output", tmp_path / output, "--training.steps", step + 2, status=0)
    assert not (tmp_path / "run" / "earlier-1").exists()
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "unbroken"))


def test_a_second_ctrl_c_stops_at_once(running):
    job = running("--parallel.pp=2", "--model.dim=512", "--training.seq_len=256", "--training.global_batch=16")
    job.starters[0].send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in job.stderr)
    job.starters[0].send_signal(signal.SIGINT)
    assert job.wait(5) == [130]


@pytest.mark.parametrize("layout", [[], FOUR_RANKS])
def test_restarts_resume_from_the_last_checkpoint_until_none_is_left(running, tmp_path, layout):
    job = running(*layout, "--job.max_restarts=2", "--checkpoint.interval=1")
    for restart in range(3):
        wait_until(lambda restart=restart: job.stdout.count("Resuming") == restart)
        job.starters[0].children()[-1].kill()
    assert job.wait() == [1]
    assert re.findall(r"restart \d of 2", job.stderr) == ["restart 1 of 2", "restart 2 of 2"]
    steps = [step["step"] for step in read_metrics(tmp_path / "run")]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.parametrize("reproducible", ["false", "true"])
def test_a_gradient_that_is_not_finite_is_named_and_never_saved(braid, small_job, tmp_path, reproducible):
    braid(*small_job[1:], "--training.steps=1", "--checkpoint.interval=1", status=0)
    braid("export", tmp_path / "run", tmp_path / "model", status=0)
    weights = load_file(tmp_path / "model" / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = np.nan
    save_file(weights, tmp_path / "model" / "model.safetensors")
    np.save(tmp_path / "tokens.npy", np.array([1] * 8 * 4 * 2 + [1, 7] + [1] * 100))
    options = ["--model.path", tmp_path / "model", "--data.path", tmp_path / "tokens.npy", "--data.shuffle=false"]
    options += ["--job.output", tmp_path / "nan", "--checkpoint.interval=3", "--training.reproducible", reproducible]
    notice, line = braid(*small_job[1:], *FOUR_RANKS, *options, status=1).stderr.splitlines()
    assert "--model.path replaces the job file's" in notice
    assert "step 3 has a loss of" in line
    assert "'embed_tokens.weight'" in line
    assert len(read_metrics(tmp_path / "nan")) == 2
    assert not list((tmp_path / "nan").glob("checkpoints/step-*"))


def test_an_update_that_overflows_is_not_saved(braid, small_job, tmp_path):
    process = braid(*small_job[1:], "--optimizer.lr=1e39", "--checkpoint.interval=1", "--parallel.tp=2", status=1)
    assert "the update of step 1 has overflowed, first in 'embed_tokens.weight'" in process.stderr
    assert not list((tmp_path / "run").glob("checkpoints/step-*"))


def test_a_rank_that_is_always_slow_is_named(running):
    job = running(
        "--parallel.dp_replicate=2", "--model.dim=128", "--training.seq_len=256", "--training.global_batch=16"
    )
    slow = job.ranks()[1]
    core = slow.cpu_affinity()[:1]
    slow.cpu_affinity(core)
    slow.nice(slow.nice() + 6)  # So that it is the slower one even if other programs crowd the first rank's core.
    job.ranks()[0].cpu_affinity(job.ranks()[0].cpu_affinity()[-1:])
    with ExitStack() as stack:
        for _ in range(3):
            hog = subprocess.Popen(["taskset", "-c", str(core[0]), "sh", "-c", "while :; do :; done"])
            stack.callback(hog.wait)
            stack.callback(hog.kill)
        wait_until(lambda: "is slow" in job.stdout, 120)
    assert f"rank 1 on host '{socket.gethostname()}' is slow" in job.stdout


def test_a_job_that_will_not_fit_is_warned_of_before_it_starts(small_job, pretend, tmp_path):
    files = ("cgroup/memory.max", "cgroup/memory/memory.limit_in_bytes")
    limited = pretend("/sys/fs/cgroup", dict.fromkeys(files, str(600 << 20)))
    for batch, warned in ((4, False), (256, True)):
        options = ["--model.ffn=20000", f"--training.global_batch={batch}", "--training.steps=1"]
        with Job(
            [*limited, *small_job, *options, "--training.microbatch=256", "--job.output", tmp_path / str(batch)]
        ) as job:
            assert job.wait(120) == [0]
            assert job.stderr.startswith("braid: warning: the job will need about") == warned
