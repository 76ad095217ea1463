"""Ranks as real processes: how they start and end."""

import os
import socket
import subprocess
import sys

import pytest


def python(code):
    return ["--", sys.executable, "-c", f"import os, sys, time; get = os.getenv; rank = int(get('RANK')); {code}"]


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
