"""Measures braid and PyTorch in turn, on two cores, and prints Markdown tables. A whole table from the CPU, of three
rounds or more, also replaces its like in docs/performance.md. Progress goes to standard error."""

import argparse
import os
import subprocess
import sys

from bench import chart, runs, tables
from bench.comparison import SIDES, Method, compare
from bench.workloads import CORES, DTYPES, LAYOUTS, WORKLOADS, Layout, Workload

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
        "precision",
        "scaling",
        "step-profile",
        "tokenizer",
        "zero-bubble",
    )
}


def run_workload(workload: Workload, chosen: list[Layout], dtype: str, options: argparse.Namespace) -> bool:
    """Prints the workload's table. Returns whether every run succeeded."""
    usual_layouts = [LAYOUTS[name] for name in workload.layouts]
    usual_sides = list(SIDES) if workload.has_peer else ["braid"]
    sides = [side for side in SIDES if side.lower() == options.only] or usual_sides
    method = Method(options.rounds, options.steps or workload.timed_steps, dtype, options.device, options.tune)
    text, succeeded = compare(workload, chosen or usual_layouts, sides, method)
    print(f"\n{workload.name}\n\n{text}", flush=True)
    is_whole = chosen in ([], usual_layouts) and sides == usual_sides and options.rounds >= runs.ROUNDS
    if succeeded and is_whole and options.device == "cpu":
        tables.write_section(f"{workload.name} {dtype}", text)
        chart.draw()
    return succeeded


def run_program(name: str, options: argparse.Namespace) -> bool:
    flags = []
    if name == "fine-tuning":
        flags = ["--no-search"] * options.no_search + [f"--steps={options.steps}"] * (options.steps is not None)
    process = subprocess.run(PROGRAMS[name] + flags, stdout=subprocess.PIPE, text=True)
    text = f"{runs.hardware()}\n\n{process.stdout}"
    print(f"\n{name}\n\n{text}", flush=True)
    if process.returncode == 0:
        tables.write_section(name, text)
    return process.returncode == 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        type=str.lower,
        metavar="NAME",
        help=f"workloads ({', '.join(WORKLOADS)}), layouts ({', '.join(LAYOUTS)}) and programs ({', '.join(PROGRAMS)})."
        " Workloads alone mean their usual layouts, layouts alone the workloads that usually have them, and no"
        " name everything",
    )
    parser.add_argument("--only", type=str.lower, choices=[side.lower() for side in SIDES], help="run one side")
    parser.add_argument(
        "--rounds", type=int, default=runs.ROUNDS, help=f"times to run each side, taking turns ({runs.ROUNDS})"
    )
    parser.add_argument("--steps", type=int, help="timed steps in a run (each workload has its own number)")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="default: float32, and bfloat16 too if there are instructions for it"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where both sides train (cpu)")
    parser.add_argument("--tune", action="store_true", help="try every candidate setting, not only the best known")
    parser.add_argument(
        "--no-search", action="store_true", help="in fine-tuning, run TRL only at its recorded settings"
    )
    options = parser.parse_args()
    known = [*WORKLOADS, *LAYOUTS, *PROGRAMS]
    for name in set(options.names) - set(known):
        parser.error(f"unknown name '{name}'; the choices are {', '.join(known)}")
    tied = [name for name in options.names if name in WORKLOADS and WORKLOADS[name].tied]
    if (
        tied
        and options.only != "braid"
        and any(LAYOUTS[name].axis in ("tp", "pp") for name in options.names if name in LAYOUTS)
    ):
        parser.error(f"the peer cannot tie the weights of {tied[0]} under tp or in a pipeline; add --only braid")
    if options.rounds < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    if (options.device != "cpu" or options.dtype) and PROGRAMS.keys() & options.names:
        parser.error("--device and --dtype are for workloads and layouts")
    options.names = options.names or [*WORKLOADS, *(PROGRAMS if options.device == "cpu" and not options.dtype else [])]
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
    has_bfloat16 = options.device != "cpu" or runs.has_bfloat16_products()
    for dtype in [options.dtype] if options.dtype else DTYPES[: 1 + has_bfloat16]:
        for workload in workloads or WORKLOADS.values():
            chosen = [layout for layout in layouts if workloads or layout.name in workload.layouts]
            if workloads or chosen:
                succeeded &= run_workload(workload, chosen, dtype, options)
    for name in filter(PROGRAMS.__contains__, options.names):
        succeeded &= run_program(name, options)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
