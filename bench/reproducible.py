"""Measures what reproducible mode costs on `small` with FSDP. The two modes take turns."""

import statistics

from bench import runs
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting

ROUNDS = 3
STEPS = 1


def speed(reproducible: bool) -> float:
    small = WORKLOADS["small"]
    job = Job(small, LAYOUTS["fsdp"], Setting(small.microbatch), STEPS + runs.UNTIMED_STEPS, reproducible)
    return runs.run(runs.braid, job).tokens_per_second


if __name__ == "__main__":
    costs = sorted(1 - speed(True) / speed(False) for _ in range(ROUNDS))
    print(f"Reproducible mode costs {statistics.median(costs):.1%} of the speed ({costs[0]:.1%} to {costs[-1]:.1%})")
