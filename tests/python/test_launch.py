"""Ranks as real processes: how they start, and that nothing is left when one of them, or the launcher, ends."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from conftest import ROOT, lines_in, wait_until


def python(code):
    return ["--", sys.executable, "-c", f"import os, sys, time; get = os.getenv; rank = int(get('RANK')); {code}"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def running_job(bin_dir, tmp_path):
    """running_job(*options) starts a long job of four ranks, and returns the launcher and them after a step."""
    launchers = []

    def start(*options):
        command = [bin_dir / "braid", "train", ROOT / "configs/quickstart.toml", "--job.output", tmp_path, *options]
        launchers.append(psutil.Popen([*command, "--training.steps=100000"], stderr=subprocess.PIPE, text=True))
        wait_until(lambda: lines_in(tmp_path / "metrics.jsonl") > 0)
        ranks = [child for child in launchers[-1].children() if "RANK" in child.environ()]
        return launchers[-1], sorted(ranks, key=lambda rank: rank.environ()["RANK"])

    yield start
    for launcher in launchers:
        if launcher.poll() is None:
            launcher.kill()
        launcher.communicate()


def test_ranks_get_their_place_a_share_of_the_cores_and_their_own_arguments(braid):
    show = "os.write(1, f\"{rank} {get('WORLD_SIZE')} {get('OMP_NUM_THREADS')} {sys.argv[1:]}\\n\".encode())"
    ranks = len(os.sched_getaffinity(0)) + 1
    process = braid("launch", "-n", ranks, *python(show), "[a,b]", "$HOME; x", status=0, env={"OMP_NUM_THREADS": ""})
    assert set(process.stdout.splitlines()) == {f"{rank} {ranks} 1 ['[a,b]', '$HOME; x']" for rank in range(ranks)}


def test_the_first_failure_stops_the_others_and_is_the_only_message(braid):
    process = braid("launch", "-n", 3, *python("sys.exit(7) if rank == 1 else time.sleep(100)"), status=1, timeout=30)
    assert process.stderr == "braid: rank 1 exited with status 7\n"


def test_a_program_that_cannot_start_is_refused(braid):
    assert "no-such-program" in braid("launch", "-n", 2, "--", "no-such-program", status=2).stderr


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_job_listens_on_loopback_and_a_killed_launcher_leaves_nothing(running_job, backend):
    before = set(Path("/dev/shm").iterdir())
    launcher, ranks = running_job(f"--parallel.backend={backend}")
    listening = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    assert len(ranks) == 4
    launcher.kill()
    wait_until(lambda: all(map(has_ended, ranks)), seconds=10)
    assert set(Path("/dev/shm").iterdir()) <= before


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_killed_rank_ends_the_job_with_one_message(running_job, backend):
    launcher, ranks = running_job(f"--parallel.backend={backend}")
    ranks[2].kill()
    (line,) = launcher.communicate(timeout=20)[1].splitlines()
    assert "rank 2 was ended by signal 9" in line
    assert launcher.returncode == 1
    assert all(map(has_ended, ranks))


def test_ranks_sleep_while_they_wait_for_a_stalled_one_and_then_time_out(running_job):
    launcher, ranks = running_job("--parallel.timeout=5")
    ranks[3].send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    used = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(1.5)
    assert all(sum(rank.cpu_times()[:2]) - before < 0.15 for rank, before in zip(ranks, used, strict=True))
    (line,) = launcher.communicate(timeout=30)[1].splitlines()
    assert "timed out after 5 s" in line
    assert all(map(has_ended, ranks))


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_the_others_finish_after_the_rank_with_the_store_has_left(bin_dir, tmp_path, backend):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "3"}
    command = [bin_dir / "early_leaver", backend, tmp_path / "left"]
    ranks = [
        subprocess.Popen(command, env=os.environ | place | {"RANK": str(r)}, stderr=subprocess.PIPE) for r in range(3)
    ]
    try:
        assert ranks[0].wait(timeout=60) == 0
        (tmp_path / "left").touch()
        assert [(rank.communicate(timeout=60)[1], rank.returncode) for rank in ranks] == [(b"", 0)] * 3
    finally:
        for rank in ranks:
            rank.kill()
