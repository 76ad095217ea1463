"""What sharding, more ranks than cores, reproducible mode, checkpoints, Muon and starting cost braid on `debug`."""

import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench import runs, tables
from bench.workloads import LAYOUTS, WORKLOADS, Job, Layout, Setting

DEBUG = WORKLOADS["debug"]


def seconds_to_first_step(layout: Layout) -> float:
    """Until the summary is printed, which is the last thing before it."""
    with tempfile.TemporaryDirectory() as name:
        job = Job(DEBUG, layout, Setting(2), steps=1)
        runs.write_tokens(job, Path(name))
        (command,) = runs.braid(job, Path(name))
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.readline()
            seconds = time.perf_counter() - start
            process.terminate()
            process.communicate()
        return seconds


def main() -> None:
    ddp, fsdp = LAYOUTS["ddp"], LAYOUTS["fsdp"]
    base = Job(DEBUG, ddp, Setting(1), steps=4, warm_up=1)
    cases = {
        "FSDP": replace(base, layout=fsdp),
        "FSDP, gathering and reducing for each microbatch": replace(base, layout=fsdp, setting=Setting(1, lean=True)),
        "tp": replace(base, layout=LAYOUTS["tp"]),
        "DDP on 8 ranks": replace(base, layout=replace(ddp, degree=8)),
        "DDP in reproducible mode": replace(base, reproducible=True),
        "DDP, ready to save at the moment of a failure": replace(base, saves=True),
        "DDP with Muon": replace(base, optimizer="muon"),
    }
    shares = runs.speeds_over(base, cases)
    rows = [{"With microbatches of 1": name, "Of DDP's speed": tables.summary(shares[name], ".0%")} for name in cases]
    print(tables.table(rows))
    seconds = tables.summary((seconds_to_first_step(fsdp) for _ in range(runs.ROUNDS)), ".2f")
    print(f"From the command to the start of the first step, with FSDP: {seconds} s.")


if __name__ == "__main__":
    main()
