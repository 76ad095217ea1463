"""One job file on several hosts, beside the same job in one process."""

import subprocess
from contextlib import ExitStack, suppress

import pytest
from clusters import FOUR_RANKS, STEPS, after_some_steps, finish, messages
from conftest import wait_until

from chaos.hosts import Hosts, obstacle
from chaos.jobs import Job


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


def test_gloo_spreads_its_traffic_over_a_list_of_interfaces(small_job, assert_trains_alike):
    if obstacle():
        pytest.skip(obstacle())
    with Hosts(2, interfaces=2) as hosts:
        job = ["env", "GLOO_SOCKET_IFNAME=eth0,eth1", *small_job, *STEPS, "--parallel.dp_shard=2", "--model.dim=64"]
        finish(Job(job, hosts, [0, 1]))
        assert min(hosts.bytes_sent(1, interface) for interface in ("eth0", "eth1")) > 20_000
        script = 'exec "$@" --parallel.interface=eth0$([ $RANK = 1 ] && echo ,eth1)'
        with Job(["sh", "-c", script, "sh", *small_job, "--parallel.pp=2"], hosts, [0, 1]) as uneven:
            assert 0 not in uneven.wait()
            assert "rank 0 is given 1 network interfaces, but rank 1 is given 2" in uneven.stderr
    assert_trains_alike("--model.dim=64")


def test_hosts_without_a_shared_file_system_are_named_before_the_first_step(hosts, small_job, tmp_path):
    (tmp_path / "run").mkdir()
    script = 'mount -t tmpfs own "$0" && exec "$@"'
    with Job(
        ["unshare", "--mount", "sh", "-c", script, tmp_path / "run", *small_job, "--parallel.pp=2"], hosts, [0, 1]
    ) as job:
        assert job.wait() == [2, 2]
        assert "of rank 1, on host 'host1', is not the folder that rank 0 has on host 'host0'" in job.stderr
        assert "loss" not in job.stdout


def test_a_run_folder_on_nfs_has_one_writer(hosts, bin_dir, small_job, tmp_path):
    on_nfs = ["env", f"LD_PRELOAD={bin_dir}/libnfs_locks.so", *small_job]
    with Job([*on_nfs, "--training.steps=1000000", "--parallel.pp=3"], hosts, [0, 1, 2]) as job:
        ranks = after_some_steps(job, tmp_path)
        assert len(list((tmp_path / "run" / "tokens").iterdir())) == 1
        with Job([*hosts.on(1), *on_nfs, *STEPS]) as second:
            assert second.wait() == [2]
            assert "another job is running" in second.stderr
        ranks[0].terminate()
        assert job.wait() == [0, 0, 0], job.stderr
    assert not (tmp_path / "run" / ".braid-lock").exists()


def test_a_rank_that_loses_the_store_while_it_joins_prints_one_line(hosts, small_job):
    """Rank 2 never comes, so rank 0 gives up and takes the store with it."""
    script = '[ $RANK = 2 ] || exec "$@" --parallel.timeout=$([ $RANK = 0 ] && echo 5 || echo 60)'
    with Job(["sh", "-c", script, "sh", *small_job, "--parallel.pp=3"], hosts, [0, 1, 2]) as job:
        assert job.wait() == [1, 1, 0]
        first, second = sorted(job.stderr.splitlines())
        assert first == "braid: rank 0 timed out after 5 s waiting for rank 2 to join the job"
        assert second.startswith("braid: rank 1 lost the store, which rank 0 hosts, while joining the job")


def test_shared_memory_that_a_launcher_leaves_on_a_host_is_noticed(hosts):
    with Job([*hosts.on(1), "touch", "/dev/shm/forgotten"]) as job, pytest.raises(AssertionError, match="forgotten"):
        job.wait()
