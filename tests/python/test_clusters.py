"""One job file under each cluster launcher, and on several hosts, beside the same job in one process."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from conftest import lines_in, losses, read_metrics, wait_until

from chaos.hosts import Hosts, obstacle
from chaos.jobs import Job

STEPS = ["--training.steps=6"]
FOUR_RANKS = ["--parallel.pp=2", "--parallel.dp_shard=2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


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


def finish(job):
    with job:
        assert set(job.wait(120)) == {0}, job.stderr
        assert job.stdout.count("done in") == 1


def after_some_steps(job, tmp_path):
    wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > 2 or not job.running(), 120)
    assert job.running(), job.stderr
    return job.ranks()


def messages(job):
    return [line for line in job.stderr.splitlines() if line.startswith("braid:")]


@pytest.mark.parametrize(
    ("layout", "places"),
    [
        ("--parallel.dp_shard=5", [0, 1, 0, 2, 1]),
        ("--parallel.pp=3 --parallel.dp_replicate=2 --parallel.interface=eth0", [0, 0, 0, 1, 1, 2]),
        ("--parallel.tp=3", [2, 0, 1]),
    ],
)
def test_ranks_started_by_hand_on_three_hosts(hosts, small_job, assert_trains_alike, layout, places):
    finish(Job([*small_job, *STEPS, *layout.split()], hosts, places))
    assert_trains_alike()


def listeners(processes):
    """The addresses that they listen on, each read in its own network namespace."""
    found = set()
    for process in processes:
        table = subprocess.check_output(["nsenter", f"--target={process.pid}", "--net", "ss", "-Hltnp"], text=True)
        found |= {line.split()[3].rpartition(":")[0] for line in table.splitlines() if f"pid={process.pid}," in line}
    return found


@pytest.fixture
def start_by_name(hosts, small_job, tmp_path):
    """start_by_name(address, places) starts ranks that look for rank 0 at 'host0', which it resolves to `address`."""
    with ExitStack() as stack:

        def start(address, places, *options, variables=""):
            (tmp_path / "host0").write_text(f"127.0.0.1 localhost\n{address} host0\n")
            (tmp_path / "host1").write_text(f"127.0.0.1 localhost\n{hosts.address(0)} host0\n")
            script = f'mount --bind "$0/$(hostname)" /etc/hosts && exec env MASTER_ADDR=host0 {variables} "$@"'
            command = ["unshare", "--mount", "sh", "-c", script, tmp_path, *small_job, "--training.steps=1000000"]
            return stack.enter_context(Job([*command, *options], hosts, places))

        yield start


@pytest.mark.parametrize(
    ("address", "places", "variables", "wanted"),
    [
        ("127.0.0.1", [0, 0], "", {"127.0.0.1"}),
        ("127.0.1.1", [0, 0], "", {"127.0.0.1"}),
        ("10.77.0.1", [0, 0], "GLOO_SOCKET_IFNAME=eth0", {"127.0.0.1"}),
        ("10.77.0.1", [0, 1], "", {"10.77.0.1", "10.77.0.2"}),
        ("127.0.1.1", [0, 1], "", {"10.77.0.1", "10.77.0.2"}),
        ("127.0.0.1", [0, 1], "LOCAL_WORLD_SIZE=1", {"10.77.0.1", "10.77.0.2"}),
        ("127.0.0.1", [0, 1], "GLOO_SOCKET_IFNAME=eth0", {"10.77.0.1", "10.77.0.2"}),
    ],
)
def test_ranks_listen_only_where_the_others_reach_them(start_by_name, tmp_path, address, places, variables, wanted):
    job = start_by_name(address, places, "--parallel.pp=2", "--parallel.backend=gloo", variables=variables)
    assert listeners(after_some_steps(job, tmp_path)) == wanted


def test_a_name_for_loopback_keeps_rank_0_there_while_it_waits_and_says_so(start_by_name):
    job = start_by_name("127.0.0.1", [0, 1], "--parallel.pp=2", "--parallel.timeout=3")
    seen = set()
    while job.running():
        with suppress(subprocess.CalledProcessError):  # A rank has just ended.
            seen |= listeners(job.ranks())
    assert seen == {"127.0.0.1"}
    assert job.wait() == [1, 1]
    assert "Rank 0 listens only on 127.0.0.1, which MASTER_ADDR 'host0' stands for" in job.stderr


def test_a_group_reduces_within_each_host_before_it_uses_the_network(hosts, small_job, tmp_path):
    def sent(backend):
        before = hosts.bytes_sent(1)
        options = ["--parallel.dp_shard=6", "--model.dim=128", "--parallel.backend", backend]
        finish(Job([*small_job, *STEPS, *options, "--job.output", tmp_path / backend], hosts, [0, 1] * 3))
        return hosts.bytes_sent(1) - before

    assert sent("auto") < 0.3 * sent("gloo")


@pytest.mark.parametrize(
    ("option", "words"),
    [("--parallel.backend=shm", "rank 1 cannot share memory"), ("--parallel.interface=eht0", "did you mean 'eth0'")],
)
def test_what_cannot_work_between_hosts_is_refused(hosts, small_job, option, words):
    with Job([*small_job, "--parallel.pp=2", "--parallel.timeout=5", option], hosts, [0, 1]) as job:
        assert set(job.wait()) <= {1, 2}
        assert words in job.stderr


@pytest.mark.parametrize("victim", [0, 3])
def test_each_host_gets_one_message_when_a_rank_dies(hosts, small_job, tmp_path, victim):
    with Job([*small_job, "--training.steps=1000000", *FOUR_RANKS], hosts, [0, 0, 1, 1]) as job:
        after_some_steps(job, tmp_path)[victim].kill()
        assert 0 not in job.wait(5)
        assert len(job.stderr.splitlines()) == 2
        assert all(f"rank {victim} has died. Rank {victim} was on host 'host{victim // 2}'" in m for m in messages(job))


def test_ranks_started_by_hand_restart_together(hosts, small_job, tmp_path, assert_trains_alike):
    options = ["--training.steps=1000000", "--parallel.pp=3", "--job.max_restarts=1", "--checkpoint.interval=1"]
    with Job([*small_job, *options], hosts, [0, 1, 2]) as job:
        after_some_steps(job, tmp_path)[1].kill()
        wait_until(lambda: "Resuming" in job.stdout or not job.running())
        job.ranks()[2].terminate()
        assert job.wait() == [0, 0, 0], job.stderr
    assert_trains_alike()


def test_torchrun_restarts_through_its_agents_store(small_job, tmp_path, assert_trains_alike):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    launcher = [*TORCHRUN, *meeting, "--nproc-per-node=4", "--max-restarts=1"]
    with Job([*launcher, *small_job, *FOUR_RANKS, "--training.steps=1000000", "--checkpoint.interval=1"]) as job:
        ranks = after_some_steps(job, tmp_path)
        assert ranks[0].environ()["TORCHELASTIC_USE_AGENT_STORE"] == "True"
        ranks[2].kill()
        wait_until(lambda: "Resuming" in job.stdout or not job.running())
        job.ranks()[0].terminate()
        assert job.wait() == [0], job.stderr
        (message,) = messages(job)
        assert "rank 2 has died" in message
    assert_trains_alike()


def test_torchrun_on_two_hosts(hosts, small_job, assert_trains_alike):
    launcher = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts.address(0)}"]
    with Job([*hosts.on(1), *launcher, "--node-rank=1", *small_job, *STEPS, *FOUR_RANKS]) as second:
        finish(Job([*hosts.on(0), *launcher, "--node-rank=0", *small_job, *STEPS, *FOUR_RANKS]))
        assert second.wait() == [0]
    assert_trains_alike()


@needs("mpirun")
def test_mpirun(small_job, assert_trains_alike):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 4]
    finish(Job([*launcher, *small_job, *STEPS, *FOUR_RANKS]))
    assert_trains_alike()
    with Job([*launcher, *small_job, "--parallel.pp=3"]) as job:
        assert job.wait() == [2]
        assert len(messages(job)) == 1


@needs("srun", "slurmctld", "slurmd", "munged")
def test_srun_on_a_cluster_of_one_node(hosts, small_job, tmp_path, assert_trains_alike):
    (tmp_path / "key").write_bytes(os.urandom(64))
    (tmp_path / "key").chmod(0o600)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "host0(127.0.0.1)",
        "AuthInfo": f"socket={tmp_path}/munge",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "NodeName": "host0 NodeAddr=127.0.0.1 CPUs=4",
        "PartitionName": "all Nodes=host0 Default=YES",
    } | {key: tmp_path / key for key in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")}
    (tmp_path / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    there = [*hosts.on(0), "env", f"SLURM_CONF={tmp_path}/slurm.conf"]
    munge = [f"--{option}={tmp_path}/{name}" for option, name in {"socket": "munge", "key-file": "key"}.items()]
    munge += [f"--{name}-file={tmp_path}/{name}" for name in ("pid", "seed")]
    with ExitStack() as daemons:
        daemons.enter_context(Job([*there, "munged", "--foreground", "--force", *munge]))
        wait_until((tmp_path / "munge").exists)
        for daemon in ("slurmctld", "slurmd"):
            daemons.enter_context(Job([*there, daemon, "-D"]))
        wait_until(lambda: "idle " in subprocess.run([*there, "sinfo"], capture_output=True, text=True).stdout)
        finish(Job([*there, "srun", "--ntasks=4", *small_job, *STEPS, *FOUR_RANKS]))
    assert_trains_alike()
