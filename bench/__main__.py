"""Measures braid and PyTorch in turn, on two cores, and prints Markdown tables. A whole one from the CPU also
replaces its like in docs/performance.md. Progress goes to standard error."""

import argparse
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field

from bench import runs, tables
from bench.tables import summary
from bench.workloads import CORES, LAYOUTS, WORKLOADS, Job, Layout, Setting, Workload, braid_settings, peer_settings

STEPS = 5
SIDES = {"braid": (runs.braid, braid_settings), "PyTorch": (runs.peer, peer_settings)}
PROGRAMS = {name: [str(runs.BIN / f"bench_{name}")] for name in ("collectives", "kernels", "memory")} | {
    name: [sys.executable, "-m", f"bench.{name.replace('-', '_')}"]
    for name in (
        "checkpoints",
        "families",
        "fine-tuning",
        "hashing",
        "launches",
        "overheads",
        "plan",
        "reproducible",
        "scaling",
        "tokenizer",
    )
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

    def measure(self, steps: int, device: str) -> None:
        tried = {}
        for setting in self.settings:
            print(f"{self.workload.name} {self.layout.name}, {self.side} ({setting}): ", end="", file=sys.stderr)
            sys.stderr.flush()
            try:
                job = Job(self.workload, self.layout, setting, steps + runs.UNTIMED_STEPS, device=device)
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


def memory_cells(ours: Entry, peer: Entry) -> dict[str, str]:
    """Both at the peer's microbatch size."""
    size = peer.settings[0].microbatch
    results = ours.results
    if size != ours.settings[0].microbatch:
        results = [runs.run(runs.braid, Job(ours.workload, ours.layout, Setting(size), steps=2))]
    own, other = (max(result.peak_memory_mb for result in side) for side in (results, peer.results))
    return {"Memory, MB": f"{own:,.0f} and {other:,.0f}: {own / other:.2f}"}


def row(sides: list[Entry], limits: list[float], device: str) -> dict[str, str]:
    cells = {"Layout": sides[0].layout.name}
    both = len(sides) == 2 and not any(entry.failed for entry in sides)
    if len(sides) == 2:
        ratio = summary((a / b for a, b in zip(sides[0].speeds, sides[1].speeds, strict=False)), ".2f")
        cells["Ratio"] = re.sub(r"^\S+", r"**\g<0>**", ratio)
    cells |= {f"{entry.side}, tokens/s": summary(entry.speeds, ",.0f").partition(" ")[0] for entry in sides}
    if device == "cpu":
        shares = ((speed / limit for speed, limit in zip(entry.speeds, limits, strict=False)) for entry in sides)
        cells["Of the limit"] = " and ".join(summary(share, ".0%").partition(" ")[0] for share in shares)
        peaks = (summary((result.peak_memory_mb for result in entry.results), ",.0f") for entry in sides)
        cells |= memory_cells(*sides) if both else {"Memory, MB": " and ".join(peaks)}
    return cells | {"Settings": "; ".join("".join(map(str, entry.settings)) or "failed" for entry in sides)}


def compare(workload: Workload, layouts: list[Layout], options: argparse.Namespace) -> bool:
    """Prints the workload's table. Returns whether every run succeeded."""
    sides = [side for side in SIDES if options.only in (None, side.lower())]
    kept = None if options.tune else 1
    table = [
        [Entry(side, workload, layout, SIDES[side][1](workload, layout)[:kept]) for side in sides] for layout in layouts
    ]
    entries = [entry for line in table for entry in line]
    steps = options.steps or STEPS
    rates = []
    for _ in range(options.rounds):
        rates.append(float(subprocess.check_output([sys.executable, "-m", "bench.matmul", workload.name])))
        for entry in entries:
            entry.measure(steps, options.device)

    limits = [rate / workload.flop_per_token for rate in rates]
    text = f"{runs.hardware()} `--rounds {options.rounds} --steps {steps}`.\n"
    text += f"`at::mm` ran at {summary((rate / 1e9 for rate in rates), '.0f')} GFLOP/s on the two.\n\n"
    text += tables.table([row(line, limits, options.device) for line in table])
    print(f"\n{workload.name}\n\n{text}", flush=True)
    succeeded = not any(entry.failed for entry in entries)
    if succeeded and len(entries) == len(SIDES) * len(LAYOUTS) and options.device == "cpu":
        tables.write_section(workload.name, text)
        tables.draw_chart(list(WORKLOADS))
    return succeeded


def run_program(name: str, options: argparse.Namespace) -> bool:
    flags = []
    if name == "fine-tuning":
        flags = ["--no-search"] * options.no_search + [f"--steps={options.steps}"] * (options.steps is not None)
    process = subprocess.run(PROGRAMS[name] + flags, stdout=subprocess.PIPE, text=True)
    print(f"\n{name}\n\n{process.stdout}", flush=True)
    if process.returncode == 0:
        tables.write_section(name, f"```\n{process.stdout}```" if name == "kernels" else process.stdout)
    return process.returncode == 0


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
    parser.add_argument("--steps", type=int, help=f"timed steps in a run ({STEPS}, and 2 in fine-tuning)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where both sides train (cpu)")
    parser.add_argument("--tune", action="store_true", help="try every candidate setting, not only the best known")
    parser.add_argument(
        "--no-search", action="store_true", help="in fine-tuning, run TRL only at its recorded settings"
    )
    options = parser.parse_args()
    known = [*WORKLOADS, *LAYOUTS, *PROGRAMS]
    for name in set(options.names) - set(known):
        parser.error(f"unknown name '{name}'; the choices are {', '.join(known)}")
    if options.rounds < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    if options.device != "cpu" and PROGRAMS.keys() & options.names:
        parser.error("--device is for workloads and layouts")
    options.names = options.names or (known if options.device == "cpu" else list(WORKLOADS))
    if options.no_search and "fine-tuning" not in options.names:
        parser.error("--no-search is for fine-tuning")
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
        succeeded &= run_program(name, options)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
