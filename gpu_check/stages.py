"""The stages, and the checks of each."""

import math
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu_check.jobs import AXES, LAYOUTS, Jobs, run_sanitized, sanitizer_command
from gpu_check.machine import ROOT, Machine
from gpu_check.runner import Body, CheckError, Runner, Trial
from gpu_check.speed import benchmark, profile

PROGRAMS = {"braid_cli": "braid", "device_test": "device_test", "device_gpu_test": "device_gpu_test"}


def jobs_at_once(machine: Machine) -> int:
    return min(max(machine.cores // 4, 1), 4)


def build(machine: Machine, runner: Runner) -> None:
    def compile_programs(trial: Trial) -> None:
        if not (ROOT / "bundle").exists():
            try:
                trial.run(ROOT / "run", "bundle")
            except CheckError:
                raise CheckError("no bundle; run ./run bundle on a machine with a network") from None
        output = trial.run(ROOT / "run", "build", *PROGRAMS, BRAID_ROUTE="bundle")
        machine.programs = Path(output.splitlines()[-1])
        trial.run(machine.programs / "braid", "--version")

    runner.run([("braid and its device tests", compile_programs)], seconds_each=math.inf)


def cases_of(program: Path, variables: dict[str, str]) -> list[tuple[str, Body]]:
    """Each case gets a process, since an error on a GPU spoils it for the rest of the process."""

    def run(case: str, trial: Trial) -> None:
        if "[  PASSED  ] 1 test" not in trial.run(program, f"--gtest_filter={case}", **variables):
            raise CheckError("the test skipped itself")

    listing = subprocess.run([program, "--gtest_list_tests"], capture_output=True, text=True)
    if listing.returncode:
        return [(program.name, lambda trial: trial.run(program, "--gtest_list_tests"))]
    cases, suite = [], ""
    for line in listing.stdout.splitlines():
        suite = line if line.endswith(".") else suite
        cases += [suite + line.strip()] * line.startswith("  ")
    where = "mock" if variables else "GPU"
    return [(f"{case} on the {where}", partial(run, case)) for case in cases]


def tests(machine: Machine, runner: Runner) -> None:
    on_gpus = cases_of(machine.programs / "device_gpu_test", {}) if machine.gpus else []
    on_the_mock = cases_of(machine.programs / "device_test", {"CUDA_VISIBLE_DEVICES": ""})
    runner.run(on_gpus + on_the_mock, seconds_each=200, at_once=jobs_at_once(machine))


def layouts(machine: Machine, runner: Runner) -> None:
    jobs = Jobs(machine)
    checks: list[tuple[str, Body]] = [(layout, partial(jobs.verify, layout)) for layout in LAYOUTS]
    checks += [("resuming in another layout", jobs.resume_in_another_layout), ("braid plan", jobs.plan)]
    checks += [("the same bits in other layouts", jobs.reproduce)]
    runner.run(checks, seconds_each=150, at_once=jobs_at_once(machine))


def nccl(machine: Machine, runner: Runner) -> None:
    jobs = Jobs(machine, across=True)
    checks: list[tuple[str, Body]] = [
        (layout, partial(jobs.verify, layout)) for layout in LAYOUTS if "parallel." in layout
    ]
    faults = {"a rank is killed": signal.SIGKILL, "a rank stalls": signal.SIGSTOP}
    checks[2:2] = [(name, partial(jobs.lose_a_rank, fault)) for name, fault in faults.items()]
    # Ranks that share a GPU take turns on it, and a kernel of NCCL's spins through its whole turn.
    runner.run(checks, seconds_each=120, at_once=min(jobs_at_once(machine), 2))


def sanitizer(machine: Machine, runner: Runner) -> None:
    if runner.skips_without(machine, "compute-sanitizer", machine.sanitizer):
        return

    def kernels(tool: str, trial: Trial) -> None:
        cases = "--gtest_filter=DeviceKernels.*"
        run_sanitized(trial, [*sanitizer_command(machine, tool), machine.programs / "device_gpu_test", cases])

    checks: list[tuple[str, Body]] = [
        (f"the kernels under {tool}", partial(kernels, tool)) for tool in ("memcheck", "racecheck", "synccheck")
    ]
    chosen = [AXES[0], AXES[1], "parallel.pp=2 parallel.dp_shard=2 training.dtype=bfloat16"]
    checks += [(layout, partial(Jobs(machine).sanitize, layout)) for layout in chosen]
    runner.run(checks, seconds_each=400, at_once=len(checks))


# Each stage's function, and what it runs with a GPU and without one.
STAGES: dict[str, tuple[Callable[[Machine, Runner], None], str, str]] = {
    "build": (build, "from the bundle, against this PyTorch", "from the bundle, against this PyTorch"),
    "tests": (tests, "the device tests, on the GPU and on the mock", "the device tests, on the mock"),
    "layouts": (layouts, "every axis and schedule against one process", "every axis and schedule, on the CPU"),
    "nccl": (nccl, "the same through NCCL, and a lost rank", "the same through Gloo in place of NCCL, and a lost rank"),
    "sanitizer": (sanitizer, "braid's kernels and short runs under compute-sanitizer", "compute-sanitizer"),
    "benchmark": (
        benchmark,
        "the 1B flavour in bfloat16, beside PyTorch",
        "a tiny model on the CPU, which says nothing of GPUs",
    ),
    "profile": (profile, "the time of each kernel in a step of the benchmark", "Nsight Compute"),
}
