"""Counts the launches of one step on the mock of a GPU, and the bytes that they move, with and without the kernels that
braid checks. launches.cpp describes the model."""

import json
import os
import subprocess

from bench import runs, tables

LAYOUTS = {
    "One GPU": [],
    "Selective recomputation": ["--training.recompute=selective"],
    "FSDP on two GPUs, each": ["--parallel.dp_shard=2"],
}


def count(options: list[str], kernels: str) -> str:
    variables = os.environ | {"BRAID_GPU_KERNELS": kernels, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([runs.BIN / "bench_launches", *options], env=variables, capture_output=True, check=True)
    launches, moved = map(sum, zip(*json.loads(run.stdout).values(), strict=True))
    return f"{launches:,} launches, {moved / 1e9:,.0f} GB"


if __name__ == "__main__":
    rows = [
        {"A step": name, "`BRAID_GPU_KERNELS=0`": count(options, "0"), "Default": count(options, "1")}
        for name, options in LAYOUTS.items()
    ]
    print(tables.table(rows), end="")
