"""ZBVZeroBubble's speed over 1F1B's, on `small` with few microbatches, where the bubble is large."""

from dataclasses import replace

from bench import runs, tables
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting

MICROBATCHES = 4


def main() -> None:
    small = WORKLOADS["small"]
    base = Job(small, LAYOUTS["1f1b"], Setting(small.global_batch // MICROBATCHES), steps=4)
    (ratios,) = runs.speeds_over(base, {"zbv": replace(base, layout=LAYOUTS["zbv"])}).values()
    print(
        f"With {MICROBATCHES} microbatches, ZBVZeroBubble runs at {tables.summary(ratios, '.2f')} times 1F1B's speed."
    )


if __name__ == "__main__":
    main()
