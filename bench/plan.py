"""Runs the layouts that `braid plan` proposes on two ranks, and times a plan for DeepSeek-V3 on 2,048 GPUs."""

import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from bench import runs, tables
from bench.workloads import CORES, LAYOUTS, WORKLOADS, Job, Setting

JOB = Job(WORKLOADS["debug"], LAYOUTS["ddp"], Setting(1), steps=4, warm_up=1)
# A run in each of these families, at the setting that the plan finds best for it.
FAMILIES = ["dp_replicate=2", "dp_shard=2", "cp=2", "tp=2", "schedule=1F1B", "schedule=ZBVZeroBubble"]
# `debug` with half as many blocks, each of which has 16 experts.
MIXTURE = replace(JOB, model_keys={"architecture": "mixtral", "layers": 4, "experts": 16, "active_experts": 2})
# The batch and the length of DeepSeek-V3's own pre-training.
DEEPSEEK_V3 = "model.flavour = 'deepseek-v3'\ntraining = {seq_len = 4096, global_batch = 15360}"
GPUS = 2048


class Plan(TypedDict):
    tokens_per_second: float
    peak_memory_mb: float
    flags: list[str]


def predictions(job: Job, *fixed: str) -> list[Plan]:
    with tempfile.TemporaryDirectory() as name:
        ((program, _, file),) = runs.braid(job, Path(name))
        options = [f"--ranks={CORES}", "--plan.count=20", "--json", *fixed]
        return list(json.loads(subprocess.check_output([program, "plan", file, *options])))


def measure(job: Job, plan: Plan) -> runs.Result:
    return runs.run(lambda job, folder: [runs.braid(job, folder)[0] + plan["flags"]], job)


def report_accuracy() -> None:
    speeds, time_errors, memory_errors = (defaultdict[str, list[float]](list) for _ in range(3))
    picks = []
    for _ in range(runs.ROUNDS):
        plans = predictions(JOB)
        best = {family: next(p for p in plans if f"--parallel.{family}" in p["flags"]) for family in FAMILIES}
        picks += [family for family in FAMILIES if best[family] is plans[0]]
        best["ep=2"] = predictions(MIXTURE, "--parallel.ep=2", "--parallel.cp=1")[0]
        for family, plan in best.items():
            result = measure(JOB if family in FAMILIES else MIXTURE, plan)
            speeds[family].append(result.tokens_per_second)
            time_errors[family].append(result.tokens_per_second / plan["tokens_per_second"] - 1)
            memory_errors[family].append(plan["peak_memory_mb"] / result.metrics[-1]["peak_memory_mb"] - 1)
    rows = [
        {
            "Layout": f"`{family}`" + ("" if family in FAMILIES else ", with 16 experts"),
            "Measured tokens/s": tables.summary(speeds[family], ",.0f"),
            "Error of the predicted time": tables.summary(time_errors[family], "+.0%"),
            "Of the predicted memory": tables.summary(memory_errors[family], "+.0%"),
        }
        for family in speeds
    ]
    print(tables.table(rows))
    medians = {family: statistics.median(speeds[family]) for family in FAMILIES}
    shares = tables.summary((medians[pick] / max(medians.values()) for pick in picks), ".0%")
    print(f"Its pick ({', '.join(sorted(set(picks)))}) had {shares} of the best measured speed.")


def report_deepseek_v3() -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as name:
        file = Path(name) / "job.toml"
        file.write_text(DEEPSEEK_V3)
        hardware = runs.ROOT / "configs" / "hardware" / "h100.toml"
        command = [str(word) for word in (runs.BIN / "braid", "plan", file, "--ranks", GPUS, "--hardware", hardware)]
        for _ in range(runs.ROUNDS):
            start = time.perf_counter()
            output = subprocess.check_output([*command, "--json"])
            seconds.append(time.perf_counter() - start)
    best: Plan = json.loads(output)[0]
    flags = " ".join(flag.removeprefix("--").partition(".")[2] for flag in best["flags"])
    print(
        f"\nPlanning DeepSeek-V3 for {GPUS:,} H100s of 96 GB took {tables.summary(seconds, '.1f')} s. "
        f"Its pick is `{flags}`. The prediction, which no run has checked, is "
        f"{best['tokens_per_second'] / GPUS:,.0f} tokens/s and {best['peak_memory_mb'] / 1024:.0f} GiB on each GPU."
    )


def main() -> None:
    report_accuracy()
    report_deepseek_v3()


if __name__ == "__main__":
    main()
