"""A mixture of experts under expert parallelism, beside the dense model with as many active parameters, and beside
transformers' Mixtral under FSDP2. The three take turns."""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

from bench import runs, tables
from bench.experts_job import ACTIVE, EXPERTS, PeerSetting
from bench.workloads import CORES, LAYOUTS, WORKLOADS, Job, Setting, Workload, braid_settings

WARM_UP = 2
SHAPES = ("small", "debug")


def routed(job: Job, folder: Path) -> list[list[str]]:
    """Trains the job's workload with experts in place of each MLP. The active ones together are as wide as that MLP."""
    keys = {"architecture": "mixtral", "experts": EXPERTS, "active_experts": ACTIVE}
    narrow = replace(job.workload, ffn=job.workload.ffn // ACTIVE)
    (command,) = runs.braid(replace(job, workload=narrow, model_keys=keys | job.model_keys), folder)
    return [[*command, f"--parallel.ep={CORES}"]]


def peer(setting: PeerSetting) -> runs.Trainer:
    def commands(job: Job, folder: Path) -> list[list[str]]:
        (folder / "setting.pickle").write_bytes(pickle.dumps(setting))
        ranks = runs.peer(replace(job, setting=Setting(setting.microbatch)), folder)
        return [[python, flag, "bench.experts_peer", *rest] for python, flag, _, *rest in ranks]

    return commands


def speed(title: str, trainer: runs.Trainer, job: Job) -> float:
    tokens_per_second = runs.run(trainer, job).tokens_per_second
    print(f"{job.workload.name}, {title}: {tokens_per_second:,.0f} tokens/s", file=sys.stderr, flush=True)
    return tokens_per_second


def fastest_setting(job: Job) -> PeerSetting:
    """Tries the setting that is usually the fastest, and its neighbours. The winner depends on the processor."""
    usual = PeerSetting(job.setting.microbatch, "grouped_mm", compiled=True)
    settings = [
        usual,
        replace(usual, experts="eager"),
        replace(usual, compiled=False),
        replace(usual, microbatch=usual.microbatch // 2),
    ]
    return max(settings, key=lambda setting: speed(f"transformers ({setting})", peer(setting), job))


def row(workload: Workload) -> dict[str, str]:
    layout = LAYOUTS["fsdp"]
    dense = Job(workload, layout, braid_settings(workload, layout)[0], WARM_UP + workload.timed_steps, warm_up=WARM_UP)
    job = replace(dense, setting=Setting(workload.global_batch // CORES))
    setting = fastest_setting(job)
    rounds = [
        (speed("dense", runs.braid, dense), speed("routed", routed, job), speed("transformers", peer(setting), job))
        for _ in range(runs.ROUNDS)
    ]
    # The routers' FLOPs are not counted, so both of braid's models have the same FLOPs for each token.
    return {
        "Shape": f"`{workload.name}`",
        "Of the dense model's GFLOP/s": tables.summary((ours / plain for plain, ours, _ in rounds), ".0%"),
        "Ratio to transformers": tables.ratio(ours / theirs for _, ours, theirs in rounds),
        "Tokens/s: dense, routed, transformers": ", ".join(
            tables.median(side, ",.0f") for side in zip(*rounds, strict=True)
        ),
        "Settings": f"{dense.setting}; {job.setting}; {setting}",
    }


if __name__ == "__main__":
    print(tables.table([row(WORKLOADS[name]) for name in SHAPES]))
