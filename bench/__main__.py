"""Measures braid and PyTorch in turn, on two cores, and prints Markdown tables. Progress goes to standard error."""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench import runs
from bench.workloads import CORES, LAYOUTS, WORKLOADS, Job, Layout, Setting, Workload, braid_settings, peer_settings

SIDES = {"braid": (runs.braid, braid_settings), "PyTorch": (runs.peer, peer_settings)}
PROGRAMS = {name: [str(runs.BIN / f"bench_{name}")] for name in ("collectives", "kernels", "memory")} | {
    name: [sys.executable, "-m", f"bench.{name}"] for name in ("checkpoints", "reproducible", "tokenizer")
}


@dataclass
class Entry:
    """One side in one layout. Its first round tries every setting that it has, and later rounds repeat the fastest."""

    side: str
    workload: Workload
    layout: Layout
    settings: list[Setting]
    results: list[runs.Result] = field(default_factory=list)
    failed: bool = False

    def measure(self, steps: int) -> None:
        tried = {}
        for setting in self.settings:
            print(f"{self.workload.name} {self.layout.name}, {self.side} ({setting}): ", end="", file=sys.stderr)
            sys.stderr.flush()
            try:
                job = Job(self.workload, self.layout, setting, steps + runs.UNTIMED_STEPS)
                tried[setting] = runs.run(SIDES[self.side][0], job)
                print(f"{tried[setting].tokens_per_second:,.0f} tokens/s", file=sys.stderr)
            except runs.RunError as error:
                print(f"failed with {error}", file=sys.stderr)
                self.failed = True
        self.settings = sorted(tried, key=lambda setting: tried[setting].tokens_per_second)[-1:]
        self.results += [tried[setting] for setting in self.settings]

    @property
    def speeds(self) -> list[float]:
        return [result.tokens_per_second for result in self.results]


def summary(values: Iterable[float], form: str) -> str:
    """The median over the rounds, and their range if there are several."""
    ordered = sorted(values)
    if not ordered:
        return "-"
    spread = f" ({ordered[0]:{form}} to {ordered[-1]:{form}})" if len(ordered) > 1 else ""
    return f"{statistics.median(ordered):{form}}{spread}"


def row(sides: list[Entry], limits: list[float]) -> dict[str, str]:
    cells = {"layout": sides[0].layout.name}
    cells |= {f"{entry.side} tokens/s": summary(entry.speeds, ",.0f") for entry in sides}
    if len(sides) == 2:
        cells["ratio"] = summary((a / b for a, b in zip(sides[0].speeds, sides[1].speeds, strict=False)), ".2f")
    for entry in sides:
        shares = (speed / limit for speed, limit in zip(entry.speeds, limits, strict=False))
        cells[f"{entry.side} of limit"] = summary(shares, ".0%")
    for entry in sides:
        peaks = [result.peak_memory_mb for result in entry.results]
        cells[f"{entry.side} MB"] = f"{max(peaks):,.0f}" if peaks else "-"
    return cells | {f"{entry.side} setting": "".join(map(str, entry.settings)) or "failed" for entry in sides}


def print_table(rows: list[dict[str, str]]) -> None:
    widths = [max(len(name), *(len(cells[name]) for cells in rows)) for name in rows[0]]
    for line in (rows[0].keys(), ["-" * width for width in widths], *(cells.values() for cells in rows)):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |", flush=True)


def compare(workload: Workload, layouts: list[Layout], options: argparse.Namespace) -> bool:
    """Prints the workload's table. Returns whether every run succeeded."""
    sides = [side for side in SIDES if options.only in (None, side.lower())]
    kept = None if options.tune else 1
    table = [
        [Entry(side, workload, layout, SIDES[side][1](workload, layout)[:kept]) for side in sides] for layout in layouts
    ]
    entries = [entry for line in table for entry in line]
    rates = []
    for _ in range(options.rounds):
        rates.append(float(subprocess.check_output([sys.executable, "-m", "bench.matmul", workload.name])))
        for entry in entries:
            entry.measure(options.steps)

    limits = [rate / workload.flop_per_token for rate in rates]
    gflops = summary((rate / 1e9 for rate in rates), ".0f")
    print(f"\n{workload.name}: at::mm runs at {gflops} GFLOP/s, a limit of {summary(limits, ',.0f')} tokens/s\n")
    print_table([row(line, limits) for line in table])
    return not any(entry.failed for entry in entries)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        type=str.lower,
        metavar="NAME",
        help=f"workloads ({', '.join(WORKLOADS)}), layouts ({', '.join(LAYOUTS)}) and programs ({', '.join(PROGRAMS)})."
        " Workloads alone mean every layout, layouts alone every workload, and no name everything",
    )
    parser.add_argument("--only", type=str.lower, choices=[side.lower() for side in SIDES], help="run one side")
    parser.add_argument("--rounds", type=int, default=1, help="times to run each side, taking turns (1)")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a run (5)")
    parser.add_argument("--tune", action="store_true", help="try every candidate setting, not only the best known")
    options = parser.parse_args()
    known = [*WORKLOADS, *LAYOUTS, *PROGRAMS]
    for name in set(options.names) - set(known):
        parser.error(f"unknown name '{name}'; the choices are {', '.join(known)}")
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    options.names = options.names or known
    return options


def main() -> int:
    options = parse_options()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < CORES:
        sys.exit(f"the benchmark needs {CORES} cores, and may use only {len(cores)}")
    os.sched_setaffinity(0, cores[:CORES])

    succeeded = True
    workloads = [WORKLOADS[name] for name in options.names if name in WORKLOADS]
    layouts = [LAYOUTS[name] for name in options.names if name in LAYOUTS]
    if workloads or layouts:
        for workload in workloads or WORKLOADS.values():
            succeeded &= compare(workload, layouts or list(LAYOUTS.values()), options)
    for name in filter(PROGRAMS.__contains__, options.names):
        print(f"\n{name}\n", flush=True)
        succeeded &= subprocess.call(PROGRAMS[name]) == 0
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
