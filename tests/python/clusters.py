"""What the tests of several hosts and of clusters' launchers share."""

from conftest import lines_in, wait_until

STEPS = ["--training.steps=6"]
FOUR_RANKS = ["--parallel.pp=2", "--parallel.dp_shard=2"]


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
