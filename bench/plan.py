"""Runs the layouts that `braid plan` proposes for `debug` on two ranks, and compares them with its predictions."""

import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import TypedDict

from bench import runs, tables
from bench.workloads import CORES, LAYOUTS, WORKLOADS, Job, Setting

JOB = Job(WORKLOADS["debug"], LAYOUTS["ddp"], Setting(1), steps=4, warm_up=1)
# A run in each of these families, at the setting that the plan finds best for it.
FAMILIES = ["dp_replicate=2", "dp_shard=2", "tp=2", "schedule=1F1B", "schedule=ZBVZeroBubble"]


class Plan(TypedDict):
    tokens_per_second: float
    peak_memory_mb: float
    flags: list[str]


def predictions() -> list[Plan]:
    with tempfile.TemporaryDirectory() as name:
        ((program, _, file),) = runs.braid(JOB, Path(name))
        options = [f"--ranks={CORES}", "--plan.count=20", "--json"]
        return list(json.loads(subprocess.check_output([program, "plan", file, *options])))


def measure(plan: Plan) -> runs.Result:
    return runs.run(lambda job, folder: [runs.braid(job, folder)[0] + plan["flags"]], JOB)


def main() -> None:
    speeds, time_errors, memory_errors = (defaultdict[str, list[float]](list) for _ in range(3))
    picks = []
    for _ in range(runs.ROUNDS):
        plans = predictions()
        for family in FAMILIES:
            plan = next(plan for plan in plans if f"--parallel.{family}" in plan["flags"])
            result = measure(plan)
            speeds[family].append(result.tokens_per_second)
            time_errors[family].append(result.tokens_per_second / plan["tokens_per_second"] - 1)
            memory_errors[family].append(plan["peak_memory_mb"] / result.metrics[-1]["peak_memory_mb"] - 1)
            if plan is plans[0]:
                picks.append(family)
    rows = [
        {
            "Layout": f"`{family}`",
            "Measured tokens/s": tables.summary(speeds[family], ",.0f"),
            "Error of the predicted time": tables.summary(time_errors[family], "+.0%"),
            "Of the predicted memory": tables.summary(memory_errors[family], "+.0%"),
        }
        for family in FAMILIES
    ]
    print(tables.table(rows))
    medians = {family: statistics.median(speeds[family]) for family in FAMILIES}
    shares = tables.summary((medians[pick] / max(medians.values()) for pick in picks), ".0%")
    print(f"Its pick ({', '.join(sorted(set(picks)))}) had {shares} of the best measured speed.")


if __name__ == "__main__":
    main()
