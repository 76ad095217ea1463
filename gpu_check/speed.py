"""The stages that measure: the benchmark beside PyTorch, and the profile of its step."""

import csv
import json
import re
import sys
from collections import Counter
from functools import partial

from gpu_check.machine import Machine
from gpu_check.runner import Body, CheckError, Runner, Trial

# What braid aims at on one H100.
TARGETS = "1.15, 0.70 and an MFU of 55%"

# A kernel belongs to the first of these whose words its name has.
KINDS = {
    "braid's kernels": ("braid",),
    "attention": ("flash", "fmha", "sdpa", "cudnn"),
    "products": ("gemm", "nvjet", "cutlass", "xmma", "splitK"),
    "LibTorch's other kernels": ("",),
}


def bench_command(machine: Machine, side: str) -> list[object]:
    braid = [f"--braid={machine.programs / 'braid'}"] * (side == "braid")
    return [sys.executable, "-m", "bench.gpu", f"--device={machine.device}", *braid]


def benchmark(machine: Machine, runner: Runner) -> None:
    """braid runs with its defaults, and PyTorch at the fastest microbatch that fits."""
    found: dict[str, list[dict[str, float]]] = {"braid": [], "PyTorch": []}

    def measure(side: str, options: list[str], trial: Trial) -> None:
        cache = machine.programs.parent / "inductor"
        output = trial.run(*bench_command(machine, side), *options, TORCHINDUCTOR_CACHE_DIR=str(cache))
        figures = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))
        found[side] += [figures] * bool(figures)  # empty for a microbatch that does not fit
        # The figures must not hide that other operators have replaced a kernel.
        runner.stage.figures += [line for line in output.splitlines() if re.match("braid: .* operators", line)]

    def peer(size: int) -> tuple[str, Body]:
        return f"PyTorch, microbatch {size}", partial(measure, "PyTorch", [f"--microbatch={size}"])

    sizes = [4, 2, 8] if machine.gpus else [4]
    runner.run([("braid", partial(measure, "braid", [])), *map(peer, sizes)], seconds_each=240)
    if all(run["microbatch"] == 2 for run in found["PyTorch"]):
        runner.run([peer(1)], seconds_each=240)

    best = {side: max(runs, key=lambda run: run["tokens_per_second"]) for side, runs in found.items() if runs}
    own = best.get("braid", {})
    for side, run in best.items():
        mfu = f"MFU {own['mfu'] * run['tflops'] / own['tflops']:5.1%}  " if own.get("mfu") else ""
        runner.stage.figures.append(
            f"{side:8} {run['tokens_per_second']:9,.0f} tokens/s  {run['tflops']:6.3g} TFLOP/s  {mfu}"
            f"{run['peak_memory_mb']:7,.0f} MB  microbatch {run['microbatch']}"
        )
    if len(best) == len(found):
        speed, memory = (own[key] / best["PyTorch"][key] for key in ("tokens_per_second", "peak_memory_mb"))
        runner.stage.figures.append(
            f"braid has {speed:.2f} times PyTorch's tokens/s, in {memory:.2f} times its memory"
            + f"; the targets are {TARGETS}" * ("H100" in "".join(machine.gpus))
        )


def last_step(report: str) -> list[tuple[str, float]]:
    """The name and the nanoseconds of each launch after the last update but one, from the CSV of Nsight Compute."""
    rows = csv.DictReader(line for line in report.splitlines() if line.startswith('"'))
    launches = [(row["Kernel Name"], float(row["Metric Value"].replace(",", ""))) for row in rows]
    updates = [index for index, (name, _) in enumerate(launches) if "AdamW" in name]
    if len(updates) < 2:
        raise CheckError("the profile has no two launches of braid's kernel for AdamW; see the job's notices")
    return launches[updates[-2] + 1 : updates[-1] + 1]


def profile(machine: Machine, runner: Runner) -> None:
    if runner.skips_without(machine, "Nsight Compute", machine.profiler):
        return

    def measure(trial: Trial) -> None:
        report = trial.folder / "launches.csv"
        # One metric takes one pass, so no kernel is replayed, and the clocks and caches stay as a run has them.
        options = ["--metrics=gpu__time_duration.sum", "--clock-control=none", "--cache-control=none"]
        options += ["--target-processes=all", "--print-units=base", "--print-kernel-base=mangled"]
        options += ["--csv", f"--log-file={report}"]
        trial.run(machine.profiler, *options, *bench_command(machine, "braid"), "--steps=2")
        step = last_step(report.read_text())
        total = sum(time for _, time in step)
        by_name: Counter[str] = Counter()
        by_kind = dict.fromkeys(KINDS, 0.0)
        for name, time in step:
            by_name[name] += round(time)
            by_kind[next(kind for kind, words in KINDS.items() if any(word in name for word in words))] += time
        counts = Counter(name for name, _ in step)
        for name, time in by_name.most_common():
            trial.transcript.append(f"{time / total:6.1%} {time / 1e6:9.3f} ms {counts[name]:5} x {name[:200]}\n")
        shares = ", ".join(f"{kind} {time / total:.0%}" for kind, time in by_kind.items())
        runner.stage.figures.append(f"{len(step)} launches, {total / 1e6:.0f} ms: {shares}")

    runner.run([("one step of the benchmark", measure)], seconds_each=400)
