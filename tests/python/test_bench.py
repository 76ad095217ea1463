"""The benchmark is fair only if braid and the peer do the same work in every layout."""

import multiprocessing
import runpy
import sys

import pytest
from conftest import read_metrics, wait_until

from bench import runs
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting, Workload, peer_settings

TINY = Workload("tiny", 16, 8, 4, 2, ffn=24, vocabulary=32, seq_len=8, global_batch=8, microbatch=2)


@pytest.fixture(scope="module")
def first_weights(braid, tmp_path_factory):
    """Those that braid starts from: what it has after a step that changes nothing."""
    folder = tmp_path_factory.mktemp("weights")
    job = Job(TINY, LAYOUTS["threads"], Setting(8), steps=1)
    runs.write_tokens(job, folder)
    (command,) = runs.braid(job, folder)
    braid(*command[1:], "--optimizer.lr=0", "--checkpoint.interval=1", status=0)
    braid("export", folder / "run", folder / "model", status=0)
    return folder / "model" / "model.safetensors"


def curves(metrics):
    return [step[key] for step in metrics for key in ("loss", "grad_norm")]


@pytest.fixture
def run_forked_peer(monkeypatch, tmp_path):
    """run_forked_peer(job) returns the peer's metrics. The ranks are forks of a process that has imported PyTorch."""
    for name, value in runs.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.peer_layouts", "torch._dynamo"])

    def run(job):
        runs.write_tokens(job, tmp_path)
        ranks = [context.Process(target=run_module, args=command[2:]) for command in runs.peer(job, tmp_path)]
        for rank in ranks:
            rank.start()
        try:
            wait_until(lambda: any(rank.exitcode for rank in ranks) or not any(rank.is_alive() for rank in ranks), 120)
            assert [rank.exitcode for rank in ranks] == [0] * len(ranks)
        finally:
            for rank in ranks:
                rank.kill()
        return read_metrics(tmp_path / "run")

    return run


def run_module(name, *arguments):
    """Does what `python -m NAME ARGUMENTS` does."""
    sys.argv[1:] = arguments
    runpy.run_module(name, run_name="__main__")


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("threads", Setting(8)),
        ("ddp", Setting(2)),
        ("fsdp", Setting(2)),
        ("tp", Setting(4)),
        ("tp", Setting(8, sequence_parallel=True)),
        ("1f1b", Setting(2, split=(5, 3))),
        ("interleaved", Setting(2, split=(3, 2, 2, 1))),
        ("zbv", Setting(2, split=(2, 3, 2, 1))),
    ],
    ids=str,
)
def test_the_peer_and_braid_train_alike_from_the_same_weights(first_weights, run_forked_peer, layout, setting):
    job = Job(TINY, LAYOUTS[layout], setting, steps=3, weights=first_weights)
    ours = curves(runs.run(runs.braid, job).metrics)
    assert len(ours) == 6
    # Importing PyTorch takes longer than the training, so only one layout starts the peer as the benchmark does.
    theirs = runs.run(runs.peer, job).metrics if layout == "ddp" else run_forked_peer(job)
    assert curves(theirs) == pytest.approx(ours, rel=1e-5)


def test_every_split_holds_all_of_the_blocks():
    for workload in WORKLOADS.values():
        for layout in filter(lambda layout: layout.schedule, LAYOUTS.values()):
            assert {sum(setting.split) for setting in peer_settings(workload, layout)} == {workload.layers}
