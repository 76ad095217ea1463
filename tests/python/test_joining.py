"""Programs whose ranks already know each other join through their own store, process group or broadcast."""

import subprocess

import pytest

from chaos.hosts import Hosts, obstacle
from chaos.jobs import Job


def start(bin_dir, tmp_path, places, hosts=None, interface=""):
    """Starts joining_rank on each of `places`, with no variables in its environment."""
    lines = []
    for rank, host in enumerate(places):
        address = hosts.address(host, hosts.interfaces - 1) if hosts else "127.0.0.1"
        words = [*(hosts.on(host) if hosts else []), "env", "-i", bin_dir / "joining_rank", tmp_path / "store"]
        lines.append(" ".join(map(str, [*words, rank, len(places), address, interface])))
    return Job(["sh", "-c", " & ".join(f"({line}; echo status $?)" for line in lines) + " & wait"])


def backends(job, ranks):
    """The size and backend of each way's groups, once their gradients are known to be one process's."""
    with job:
        job.wait(120)
        rows = [line.split() for line in job.stdout.splitlines()]
        assert [row[1] for row in rows if row[0] == "status"] == ["0"] * ranks, job.stderr
        assert job.stderr == ""
    rows = [row for row in rows if row[0] != "status"]
    assert len(rows) == 4 * ranks
    assert max(float(row[3]) for row in rows) < 1e-6
    return {" ".join(row[:3]) for row in rows}


@pytest.fixture
def two_networks():
    """Two hosts whose eth0 leads nowhere, and which both have the address of Docker's bridge."""
    if obstacle():
        pytest.skip(obstacle())
    with Hosts(2, interfaces=2) as hosts:
        hosts.set_link(1, up=False)
        for host in range(2):
            subprocess.run([*hosts.on(host), "ip", "address", "add", "172.17.0.1/32", "dev", "lo"], check=True)
        yield hosts


def test_on_one_host_every_way_gives_shared_memory_and_one_processs_gradients(bin_dir, tmp_path):
    found = backends(start(bin_dir, tmp_path, [0, 0, 0]), 3)
    assert found == {"store 3 shm", "backend 3 shm", "broadcast 3 shm", "subgroup 2 shm", "subgroup 1 auto"}


def test_across_hosts_the_ranks_find_the_network_that_joins_them(bin_dir, tmp_path, two_networks):
    found = backends(start(bin_dir, tmp_path, [1, 0, 1], two_networks), 3)
    assert found == {"store 3 gloo", "backend 3 gloo", "broadcast 3 gloo", "subgroup 2 shm", "subgroup 1 auto"}


def test_an_interface_that_leads_nowhere_is_every_ranks_error(bin_dir, tmp_path, two_networks):
    with start(bin_dir, tmp_path, [0, 1], two_networks, "eth0") as job:
        job.wait()
        assert job.stdout.split() == ["status", "2"] * 2
        assert job.stderr.count("rank 1 cannot connect to 10.77.0.1") == 2
