"""A short form of ./run chaos, and a long run that must not grow."""

import signal
import subprocess
import sys

from conftest import ROOT, lines_in, wait_until

from chaos.jobs import Job


def test_one_fault_of_each_kind_leaves_the_run_as_it_would_have_been():
    process = subprocess.run(
        [sys.executable, "-m", "chaos", "--faults=13", "--seconds=inf"], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "bit for bit" in process.stdout


def megabytes(rank):
    """Shared memory counts whole, since the pages of a ring become resident one by one on its first lap."""
    private = rank.memory_info().rss - rank.memory_info().shared
    return (private + sum(region.size for region in rank.memory_maps() if "memfd:" in region.path)) / 2**20


def test_memory_and_open_files_stay_flat_over_2000_steps(small_job, tmp_path):
    options = "--parallel.pp=2 --parallel.dp_shard=2 --checkpoint.interval=100 --checkpoint.async=true"
    # The job runs until it is stopped, so that no look can fall into its end, when it closes its files.
    with Job([*small_job, *options.split(), "--validation.fraction=0.1", "--training.steps=1000000"]) as job:

        def least_after(step):
            """The least of a few looks, since a save in the background holds some of both."""
            looks = []
            for later in range(step, step + 90, 15):
                wait_until(lambda later=later: lines_in(tmp_path / "run" / "metrics.jsonl") >= later, 280)
                ranks = job.ranks()
                looks.append([sum(map(megabytes, ranks)), sum(r.num_fds() for r in ranks)])
            return [min(column) for column in zip(*looks, strict=True)]

        (early_mb, early_files), (late_mb, late_files) = least_after(300), least_after(2000)
        print(f"{early_mb:.1f} MB and {early_files} files, then {late_mb:.1f} MB and {late_files}")
        assert late_files == early_files
        assert late_mb < early_mb + 8
        job.send_to_all(signal.SIGTERM)
        assert job.wait() == [0]
