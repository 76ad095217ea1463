"""Measures braid and PyTorch in turn, on two cores, and prints Markdown tables. Progress goes to standard error.
A table also replaces the one in docs/performance.md, unless it comes from a GPU, from fewer than three rounds of a
workload, or from other layouts or sides than the page shows."""

import argparse
import itertools
import os
import subprocess
import sys

from bench import chart, runs, tables
from bench.comparison import SIDES, Method, compare
from bench.workloads import CORES, DTYPES, LAYOUTS, WORKLOADS, Layout, Workload

PROGRAMS = {
    "collectives": "shared memory beside Gloo",
    "kernels": "the fused operators beside plain ATen",
    "memory": "what FSDP, each schedule and the loss hold",
    "checkpoints": "saving and loading beside torch.distributed.checkpoint",
    "context": "context parallelism beside FSDP, at 8,192 tokens",
    "coordination": "start-up, the monitor, saving and resuming, with up to 16,384 simulated ranks",
    "many-ranks": "the same on 64 real ranks",
    "experts": "a mixture of experts beside a dense model and beside transformers",
    "families": "each model family beside Llama",
    "fine-tuning": "configs/chat.toml beside TRL",
    "hashing": "what hashing the data adds to tokenising it",
    "launches": "the kernels that a step launches on the mock of a GPU",
    "overheads": "what sharding, many ranks, reproducible mode, checkpoints, Muon and starting cost",
    "plan": "the errors of `braid plan`, and its time for 2,048 GPUs",
    "precision": "bfloat16's loss curve beside float32's",
    "resnet": "DDP on the ResNet of examples/self_play beside PyTorch's",
    "scaling": "speed and memory on a much larger model",
    "step-profile": "where a step's time goes",
    "tokenizer": "`braid prepare` beside the tokenizers package",
    "zero-bubble": "ZBVZeroBubble beside 1F1B",
}
COMPILED_PROGRAMS = ("collectives", "coordination", "kernels", "memory")
WORKLOAD_OPTIONS = ("only", "rounds", "steps", "dtype", "device", "tune")
NAMES = f"""\
workloads: {", ".join(WORKLOADS)}
layouts: {", ".join(LAYOUTS)}
  A workload without layouts runs in those of its table. A layout without workloads runs each one whose table has it.
programs, each with a method of its own:
""" + "".join(f"  {name:14}{subject}\n" for name, subject in PROGRAMS.items())


def usual_sides(workload: Workload) -> list[str]:
    return list(SIDES) if workload.has_peer else ["braid"]


def chosen_sides(workload: Workload, options: argparse.Namespace) -> list[str]:
    return [side for side in SIDES if side.lower() == options.only] or usual_sides(workload)


def run_workload(workload: Workload, chosen: list[Layout], dtype: str, options: argparse.Namespace) -> bool:
    """Prints the workload's table. Returns whether every run succeeded."""
    usual_layouts = [LAYOUTS[name] for name in workload.layouts]
    sides = chosen_sides(workload, options)
    method = Method(options.rounds, options.steps or workload.timed_steps, dtype, options.device, options.tune)
    text, succeeded = compare(workload, chosen or usual_layouts, sides, method)
    print(f"\n{workload.name}\n\n{text}", flush=True)
    is_whole = chosen in ([], usual_layouts) and sides == usual_sides(workload) and options.rounds >= runs.ROUNDS
    if succeeded and is_whole and options.device == "cpu":
        tables.write_section(f"{workload.name} {dtype}", text)
        chart.draw()
    return succeeded


def run_program(name: str, options: argparse.Namespace) -> bool:
    flags = []
    if name == "fine-tuning":
        flags = ["--no-search"] * options.no_search + [f"--steps={options.steps}"] * (options.steps is not None)
    module = [sys.executable, "-m", f"bench.{name.replace('-', '_')}"]
    command = [str(runs.BIN / f"bench_{name}")] if name in COMPILED_PROGRAMS else module
    process = subprocess.run(command + flags, stdout=subprocess.PIPE, text=True)
    text = f"{runs.hardware()}\n\n{process.stdout}"
    print(f"\n{name}\n\n{text}", flush=True)
    if process.returncode == 0:
        tables.write_section(name, text)
    return process.returncode == 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="./run bench", description=__doc__, epilog=NAMES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", type=str.lower, metavar="NAME", help="what to measure (all of it)")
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
    return parser


def has_gpu() -> bool:
    import torch  # Only here, because it takes seconds and memory.

    return torch.cuda.is_available()


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args(arguments)
    known = [*WORKLOADS, *LAYOUTS, *PROGRAMS]
    for name in set(options.names) - set(known):
        parser.error(f"unknown name '{name}'; the choices are {', '.join(known)}")
    if options.rounds < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    given = [option for option in WORKLOAD_OPTIONS if getattr(options, option) != parser.get_default(option)]
    options.names = options.names or [*WORKLOADS, *([] if given else PROGRAMS)]
    for name, option in itertools.product(options.names, given):
        if name in PROGRAMS and (name, option) != ("fine-tuning", "steps"):
            parser.error(f"--{option} is for workloads and layouts; run {name} without it")
    if options.no_search and "fine-tuning" not in options.names:
        parser.error("--no-search is for fine-tuning")
    splits_weights = any(LAYOUTS[name].axis in ("tp", "pp") for name in options.names if name in LAYOUTS)
    for workload in (WORKLOADS[name] for name in options.names if name in WORKLOADS):
        if workload.tied and splits_weights and "PyTorch" in chosen_sides(workload, options):
            parser.error(
                f"the peer cannot tie the weights of {workload.name} under tp or in a pipeline; add --only braid"
            )
    if options.device == "cuda" and not has_gpu():
        parser.error("--device is cuda, but PyTorch finds no GPU; leave it out to measure the CPU")
    return options


def main() -> int:
    options = parse_options(sys.argv[1:])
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
