"""Builds braid against the PyTorch of python3, runs its device tests, and benchmarks it, with no network. Without a GPU
it does the same on the CPU and on the mock, at small sizes. It exits with 1 if a check has failed."""

import argparse
import hashlib
import math
import signal
import sys
from pathlib import Path

from gpu_check.machine import Machine
from gpu_check.results import Results
from gpu_check.runner import Runner
from gpu_check.stages import PROGRAMS, STAGES

STAGE_SECONDS = 450


def parse_options() -> argparse.Namespace:
    stages = "".join(f"\n  {name:10} {subject}" for name, (_, subject, _) in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="./run gpu-check",
        description=__doc__,
        epilog=f"stages:{stages}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="gets summary.txt, results.json and a log for each stage"
    )
    parser.add_argument(
        "stages", nargs="*", type=str.lower, metavar="STAGE", help="default: all. What is stale is always built"
    )
    options = parser.parse_args()
    for name in set(options.stages) - set(STAGES):
        parser.error(f"unknown stage '{name}'; the choices are {', '.join(STAGES)}")
    if str(options.folder) in STAGES:
        parser.error(f"'{options.folder}' is a stage; name the folder for the results first")
    return options


def run_stage(name: str, machine: Machine, results: Results) -> bool:
    function, with_gpu, without_gpu = STAGES[name]
    if name != "build":
        results.log(name).unlink(missing_ok=True)
    runner = Runner(
        results, name, with_gpu if machine.gpus else without_gpu, math.inf if name == "build" else STAGE_SECONDS
    )
    function(machine, runner)
    runner.finish()
    return runner.stage.count("failed") == 0


def checksum_of_programs(machine: Machine) -> str:
    checksum = hashlib.sha256()
    for program in PROGRAMS.values():
        checksum.update((machine.programs / program).read_bytes())
    return checksum.hexdigest()


def check(machine: Machine, results: Results, names: list[str]) -> bool:
    print(*machine.describe(), "build: compiling what is stale, which from cold takes minutes", sep="\n", flush=True)
    if not run_stage("build", machine, results):
        return False
    results.note_programs(checksum_of_programs(machine))
    outcomes = [run_stage(name, machine, results) for name in STAGES if name != "build" and name in names]
    return all(outcomes)


def main() -> int:
    options = parse_options()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        machine = Machine.find()
        results = Results(options.folder, list(STAGES), machine.describe())
    except OSError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    try:
        status = 0 if check(machine, results, options.stages or list(STAGES)) else 1
    except KeyboardInterrupt:
        status = 130
    print(f"\n{results.summary()}", end="")
    return status


if __name__ == "__main__":
    sys.exit(main())
