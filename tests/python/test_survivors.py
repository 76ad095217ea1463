"""Jobs with replicas that lose ranks, and elastic jobs that lose or gain hosts."""

import signal
import socket
from contextlib import ExitStack

import pytest
from conftest import lines_in, losses, read_metrics, saved_steps, wait_until
from safetensors.numpy import load_file

from chaos import torchrun
from chaos.jobs import Job

REPLICAS = ["--parallel.dp_replicate=2", "--parallel.dp_shard=2"]
EXACT = ["--training.reproducible=true", "--validation.fraction=0.1", "--validation.interval=1"]


def numbers(run):
    return [(step["step"], step["loss"], step["validation_loss"]) for step in read_metrics(run)]


def test_the_survivors_save_without_rank_zero_and_restore_its_last_line(start_job, run_job, tmp_path):
    run = tmp_path / "run"
    job = start_job(*REPLICAS, *EXACT)
    job.ranks()[0].kill()
    assert job.wait(10) == [1]
    (saved,) = saved_steps(run)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{saved}"]
    assert saved - lines_in(run / "metrics.jsonl") in (0, 1)
    assert job.stdout.count("The surviving ranks have saved") == len(job.stderr.splitlines()) == 1

    # As if rank 0 had died before it logged the step.
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[: saved - 1]) + '{"step":')
    for output in ("run", "calm"):
        run_job(f"{' '.join(EXACT)} --training.steps={saved + 2} --job.output={output}")
    assert numbers(run) == numbers(tmp_path / "calm")


@pytest.mark.parametrize(("victims", "options"), [((1, 3), []), ((1,), ["--checkpoint.interval=0"])])
def test_nothing_is_saved_without_the_whole_state_or_without_checkpoints(start_job, tmp_path, victims, options):
    job = start_job(*REPLICAS, *options)
    ranks = job.ranks()
    for victim in victims:
        ranks[victim].kill()
    assert job.wait(10) == [1]
    assert not list((tmp_path / "run").glob("checkpoints/*"))
    assert ("do not hold the whole state" in job.stdout) == (not options)


def test_a_job_that_is_told_to_stop_does_not_wait_out_the_timeout_for_a_silent_rank(start_job, tmp_path):
    """As when Slurm ends a job whose node has failed, and kills it 30 s later."""
    job = start_job("--parallel.dp_replicate=2", "--parallel.timeout=300")
    survivor, lost = job.ranks()
    lost.suspend()
    survivor.terminate()
    assert job.wait(30) == [1]
    assert "rank 1 stalled or got cut off" in job.stderr
    assert saved_steps(tmp_path / "run")[-1] >= lines_in(tmp_path / "run" / "metrics.jsonl")


def test_a_users_program_saves_although_its_launcher_sends_sigterm(braid, bin_dir, tmp_path):
    process = braid("launch", "-n", 2, "--", bin_dir / "surviving_rank", tmp_path, status=1, timeout=30)
    assert "The surviving ranks have saved" in process.stderr
    saved = {name: load_file(file)[name].item() for file in tmp_path.glob("step-3/shard-*") for name in load_file(file)}
    assert saved == {"sum": 6, "step": 3}


def test_a_rank_that_restarts_by_itself_waits_for_a_slow_survivor(small_job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={probe.getsockname()[1]}"]
    command = [*small_job, "--parallel.dp_replicate=2", "--job.max_restarts=1", "--training.steps=1000000"]
    with Job(["env", *meeting, "RANK=0", *command]) as first, Job(["env", *meeting, "RANK=1", *command]) as second:
        wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > 2)
        (survivor,), (lost,) = first.ranks(), second.ranks()
        survivor.suspend()
        lost.kill()
        wait_until(lambda: any(rank != second.starters[0] and rank.net_connections() for rank in second.ranks()))
        survivor.resume()
        wait_until(lambda: "Resuming" in first.stdout or not second.running())
        assert second.running(), second.stderr
        first.send_to_all(signal.SIGTERM)
        assert first.wait() == second.wait() == [0]


def test_a_divergence_is_not_saved_as_a_failure_is(run_job, tmp_path):
    run_job(f"{' '.join(REPLICAS)} --optimizer.lr=1e30", status=1)
    assert [path.name[:17] for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["before-divergence"]


def test_an_auto_degree_takes_the_ranks_that_each_start_has(braid, small_job, run_job, tmp_path):
    """As a job that Slurm requeues on other nodes."""
    options = ["--parallel.pp=2", "--parallel.dp_shard=auto", "--training.reproducible=true"]
    for ranks, steps in ((6, 2), (4, 4)):
        output = braid("launch", "-n", ranks, "--", *small_job, *options, f"--training.steps={steps}", status=0).stdout
        assert f"dp_shard {ranks // 2}" in output
    refusal = braid("launch", "-n", 3, "--", *small_job, *options, status=2).stderr
    assert "needs a multiple of 2 ranks" in refusal
    assert "dp_shard = auto is 1" in braid("train", tmp_path / "run/resolved.toml", "--training.steps=6").stderr
    run_job("--training.reproducible=true --training.steps=6 --job.output=calm")
    assert losses(read_metrics(tmp_path / "run")) == losses(read_metrics(tmp_path / "calm"))


def test_torchrun_goes_on_when_a_host_joins_and_when_one_is_taken_away(hosts, small_job, run_job, tmp_path):
    run = tmp_path / "run"
    options = ["--parallel.pp=2", "--parallel.dp_replicate=auto", "--training.reproducible=true"]
    with ExitStack() as stack:
        jobs: list[Job] = []

        def add_host():
            command = [*small_job, *options, "--training.steps=1000000"]
            jobs.append(stack.enter_context(torchrun.start_host(hosts, len(jobs), 0, 2, command)))

        def await_steps_on_all_hosts():
            wait_until(lambda: torchrun.replicas_in(jobs) == len(jobs) or not jobs[0].running(), 120, pause=0.05)
            wanted = lines_in(run / "metrics.jsonl") + 2
            wait_until(lambda: lines_in(run / "metrics.jsonl") > wanted or not jobs[0].running())
            assert all(job.running() for job in jobs), jobs[0].stderr

        add_host()
        add_host()
        await_steps_on_all_hosts()
        add_host()
        await_steps_on_all_hosts()
        torchrun.stop([jobs.pop(1)])
        await_steps_on_all_hosts()
        jobs[1].send_to_all(signal.SIGKILL)
        wait_until(lambda: "The surviving ranks have saved" in jobs[0].stdout)
    (last,) = saved_steps(run)[-1:]
    run_job(f"--training.reproducible=true --training.steps={last} --job.output=calm")
    found = losses(read_metrics(run))
    assert last - 1 <= len(found) <= last
    assert found == losses(read_metrics(tmp_path / "calm"))[: len(found)]
