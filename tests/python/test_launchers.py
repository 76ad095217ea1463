"""One job file under each cluster launcher, beside the same job in one process."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from clusters import FOUR_RANKS, STEPS, after_some_steps, finish, messages
from conftest import lines_in, read_metrics, saved_steps, wait_until

from chaos.jobs import Job

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
SLURM = ("srun", "slurmctld", "slurmd", "munged")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


MPIRUNS = pytest.mark.parametrize(
    "mpirun",
    [
        pytest.param(
            "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo",
            marks=needs("mpirun"),
            id="openmpi",
        ),
        pytest.param("mpiexec.hydra -iface lo", marks=needs("mpiexec.hydra"), id="mpich"),
    ],
)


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


def test_torchruns_hosts_meet_again_after_a_restart_that_only_one_has_counted(
    hosts, small_job, tmp_path, assert_trains_alike
):
    def agent(host):
        meeting = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={hosts.address(0)}",
            f"--rdzv-conf=is_host={int(host == 0)}",
        ]
        launcher = [*TORCHRUN, *meeting, "--rdzv-id=job", f"--local-addr={hosts.address(host)}", "--nnodes=2"]
        options = ["--training.steps=1000000", "--checkpoint.interval=1", "--parallel.timeout=8", "--parallel.pp=2"]
        return Job([*hosts.on(host), *launcher, "--max-restarts=1", *small_job, *options])

    with agent(0) as first, agent(1) as second:
        after_some_steps(first, tmp_path)
        second.ranks()[0].suspend()
        wait_until(lambda: "Resuming" in first.stdout or not first.running(), 120)
        assert [job.ranks()[0].environ()["TORCHELASTIC_RESTART_COUNT"] for job in (first, second)] == ["1", "0"]
        first.ranks()[0].terminate()
        assert first.wait() == second.wait() == [0], first.stderr
    assert_trains_alike()


@pytest.mark.parametrize(
    ("threads", "options", "is_said"), [(1, "", True), (2, "", False), (1, "--parallel.threads=1", False)]
)
def test_torchruns_one_thread_is_pointed_out(run_job, threads, options, is_said):
    variables = {"TORCHELASTIC_RUN_ID": "job", "RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": str(threads)}
    assert ("start torchrun with OMP_NUM_THREADS=" in run_job(options, env=variables).stderr) == is_said


@MPIRUNS
def test_mpirun(mpirun, small_job, assert_trains_alike):
    launcher = [*mpirun.split(), "-n", 4]
    finish(Job([*launcher, *small_job, *STEPS, *FOUR_RANKS]))
    assert_trains_alike()
    with Job([*launcher, *small_job, "--parallel.pp=3"]) as job:
        assert job.wait() == [2]
        assert len(messages(job)) == 1


@MPIRUNS
def test_mpirun_passes_on_the_signal_that_the_manual_gives_for_stopping(mpirun, small_job, tmp_path):
    with Job([*mpirun.split(), "-n", 4, *small_job, "--training.steps=1000000", *FOUR_RANKS]) as job:
        after_some_steps(job, tmp_path)
        job.starters[0].send_signal(signal.SIGUSR1)
        assert job.wait() == [0], job.stderr
    assert len(saved_steps(tmp_path / "run")) == 1


@pytest.mark.parametrize("names", ["SLURM_PROCID=$RANK", "-u WORLD_SIZE PMI_RANK=$RANK PMI_SIZE=2 MPI_LOCALNRANKS=1"])
def test_the_rank_may_come_from_a_launchers_own_variable(hosts, small_job, assert_trains_alike, names):
    finish(
        Job(["sh", "-c", f'exec env -u RANK {names} "$@"', "sh", *small_job, *STEPS, "--parallel.pp=2"], hosts, [0, 1])
    )
    assert_trains_alike()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "1"}, "mpirun -genv MASTER_ADDR HOST"),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "4"}, "the launcher has started 2 ranks"),
        ({"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH", "WORLD_SIZE": "2"}, "start braid with srun"),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "2", "RANK": "0"}, "; unset RANK"),
    ],
)
def test_a_launchers_variables_that_do_not_suffice_are_refused(run_job, variables, words):
    assert words in run_job("--parallel.pp=2", env=variables, status=2).stderr


@pytest.fixture(scope="module")
def slurm(hosts, tmp_path_factory):
    """What to put before a command to run it on the first node of a cluster of the three hosts."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    (folder / "hosts").write_text("".join(f"{hosts.address(host)} host{host}\n" for host in range(hosts.count)))
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "host0",
        "AuthInfo": f"socket={folder}/munge",
        "ProctrackType": "proctrack/linuxproc",
        "SchedulerParameters": "bf_interval=1",
        "SlurmdParameters": "config_overrides",
        "NodeName": "host[0-2] CPUs=4",
        "PartitionName": "all Nodes=host[0-2] Default=YES",
    }
    settings |= {key: folder / key for key in ("StateSaveLocation", "SlurmctldPidFile")}
    settings |= {key: folder / f"{key}-%n" for key in ("SlurmdSpoolDir", "SlurmdPidFile")}
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    with_names = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', folder / "hosts"]
    nodes = [[*hosts.on(host), *with_names, "env", f"SLURM_CONF={folder}/slurm.conf"] for host in range(hosts.count)]
    munge = [f"--{option}={folder}/{name}" for option, name in {"socket": "munge", "key-file": "key"}.items()]
    munge += [f"--{name}-file={folder}/{name}" for name in ("pid", "seed")]
    with ExitStack() as daemons:
        daemons.enter_context(Job([*nodes[0], "munged", "--foreground", "--force", *munge]))
        wait_until((folder / "munge").exists)
        for daemon in ([*nodes[0], "slurmctld"], *([*node, "slurmd"] for node in nodes)):
            daemons.enter_context(Job([*daemon, "-D"]))
        wait_until(
            lambda: "idle host[0-2]" in subprocess.run([*nodes[0], "sinfo"], capture_output=True, text=True).stdout
        )
        yield nodes[0]


@needs(*SLURM)
@pytest.mark.parametrize(
    "command",
    [
        "srun --nodes=1 --ntasks=4 JOB",
        "srun --nodes=2 --ntasks=4 JOB",
        "srun --mpi=pmi2 --nodes=2 --ntasks=4 JOB",
        "srun --nodelist=host2 --ntasks=1 JOB : --nodelist=host0 --ntasks=3 JOB",
        "salloc --nodes=3 srun --nodes=1 --nodelist=host2 --ntasks=1 JOB : --nodes=1 --nodelist=host0 --ntasks=3 JOB",
    ],
)
def test_srun(slurm, small_job, assert_trains_alike, command):
    job = shlex.join(map(str, [*small_job, *STEPS, *FOUR_RANKS]))
    finish(Job([*slurm, *shlex.split(command.replace("JOB", job))]))
    assert_trains_alike()


@needs(*SLURM, "script")
@pytest.mark.parametrize("prefix", ["", "srun --overlap"])
def test_a_job_runs_once_from_the_shell_of_srun(slurm, small_job, assert_trains_alike, prefix):
    # As an interactive shell does, this one ends at once where it has no terminal.
    line = f"test -t 0 || exit 0; {prefix} {shlex.join(map(str, [*small_job, *STEPS, *FOUR_RANKS]))}; exit $?"
    finish(Job([*slurm, "script", "-qec", f"srun --nodes=1 --ntasks=4 --pty sh -c {shlex.quote(line)}", "/dev/null"]))
    assert_trains_alike()


@needs(*SLURM, "sbatch", "scancel")
@pytest.mark.parametrize(("start", "options"), [("srun", []), ("exec", ["--batch"])])
def test_scancel_passes_on_the_signal_that_the_manual_gives(slurm, small_job, tmp_path, start, options):
    line = f"{start} {shlex.join(map(str, small_job))} --training.steps=1000000 --parallel.pp=2"
    sbatch = ["sbatch", "--parsable", "--nodes=1", "--ntasks=2", f"--output={tmp_path}/log", f"--wrap={line}"]
    number = subprocess.check_output([*slurm, *sbatch], text=True).strip()
    wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > 2)
    subprocess.run([*slurm, "scancel", "--signal=USR1", *options, number], check=True)
    wait_until(lambda: not subprocess.check_output([*slurm, "squeue", "--noheader"]))
    assert len(saved_steps(tmp_path / "run")) == 1, (tmp_path / "log").read_text()


@needs(*SLURM, "sbatch", "scontrol", "scancel")
def test_a_requeued_job_resumes_on_the_nodes_that_are_left(slurm, small_job, tmp_path):
    def slurms(*command):
        return subprocess.check_output([*slurm, *command], text=True).strip()

    def await_steps_with(words):
        wait_until(lambda: log.exists() and words in log.read_text(), 120)
        wanted = lines_in(tmp_path / "run" / "metrics.jsonl") + 2
        wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > wanted)

    log = tmp_path / "log"
    line = f"srun {shlex.join(map(str, small_job))} --training.steps=1000000 --parallel.dp_replicate=auto"
    options = ["--nodes=2-3", "--ntasks-per-node=1", "--requeue", "--open-mode=append", f"--output={log}"]
    number = slurms("sbatch", "--parsable", *options, f"--wrap={line}")
    await_steps_with("dp_replicate 3")
    slurms("scontrol", "update", "NodeName=host2", "State=DRAIN", "Reason=test")
    slurms("scontrol", "requeue", number)
    wait_until(lambda: slurms("squeue", "--noheader", "--format=%T") == "PENDING", pause=0.1)
    slurms("scontrol", "update", f"JobId={number}", "StartTime=now")
    await_steps_with("dp_replicate 2")
    slurms("scancel", "--signal=USR1", number)
    wait_until(lambda: not slurms("squeue", "--noheader"), pause=0.1)
    slurms("scontrol", "update", "NodeName=host2", "State=RESUME")
    assert "Resuming from the checkpoint" in log.read_text()
    metrics = read_metrics(tmp_path / "run")
    assert [step["step"] for step in metrics] == list(range(1, len(metrics) + 1))
