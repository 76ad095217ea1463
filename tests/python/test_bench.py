"""The benchmark is fair only if the peer does all of the work in every layout."""

import functools

import pytest

from bench import runs
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting, Workload, peer_settings

TINY = Workload("tiny", 16, 8, 4, 2, ffn=24, vocabulary=32, seq_len=8, global_batch=8, microbatch=2)


@functools.cache
def curves(layout, setting):
    metrics = runs.run(runs.peer, Job(TINY, LAYOUTS[layout], setting, steps=3)).metrics
    return [step[key] for step in metrics for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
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
def test_the_peer_trains_alike_in_every_layout(layout, setting):
    assert curves(layout, setting) == pytest.approx(curves("threads", Setting(8)), rel=1e-5)


def test_every_split_holds_all_of_the_blocks():
    for workload in WORKLOADS.values():
        for layout in filter(lambda layout: layout.schedule, LAYOUTS.values()):
            assert {sum(setting.split) for setting in peer_settings(workload, layout)} == {workload.layers}
