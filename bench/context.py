"""Measures context parallelism on two ranks: its speed beside FSDP's, and its activations beside one rank's."""

import subprocess
import sys

from bench import runs, tables
from bench.workloads import CORES, LAYOUTS, Job, Layout, Setting, Workload

LONG = Workload("long", 256, 4, 4, 2, ffn=768, vocabulary=2048, seq_len=8192, global_batch=CORES)
JOBS = {
    "dp_shard": Job(LONG, LAYOUTS["fsdp"], Setting(1, lean=True), steps=2, warm_up=1),
    "cp": Job(LONG, Layout("cp", "cp"), Setting(1, lean=True), steps=2, warm_up=1),
}


def activations_mb(ranks: int) -> float:
    """The fullest rank's peak in a step on one sequence, above what it holds between steps."""
    sizes = (LONG.seq_len, LONG.vocabulary, LONG.dim, LONG.layers, LONG.heads, LONG.kv_heads, LONG.ffn)
    program = [runs.BIN / "bench_memory", "context", *sizes]
    command = [runs.BIN / "braid", "launch", "-n", ranks, "--", *program]
    return float(subprocess.check_output(list(map(str, command)), text=True, timeout=runs.TIMEOUT_SECONDS))


def main() -> None:
    speeds: dict[str, list[float]] = {axis: [] for axis in JOBS}
    for _ in range(runs.ROUNDS):
        for axis, job in JOBS.items():
            speeds[axis].append(runs.run(runs.braid, job).tokens_per_second)
            print(f"{axis}: {speeds[axis][-1]:.0f} tokens/s", file=sys.stderr)
    memory = {"dp_shard": activations_mb(1), "cp": activations_mb(CORES)}
    rows = [
        {
            "Layout": f"`{axis} = {CORES}`",
            "Tokens/s": tables.summary(speeds[axis], ",.0f"),
            "Share of FSDP's": tables.summary(
                (own / base for own, base in zip(speeds[axis], speeds["dp_shard"], strict=True)), ".0%"
            ),
            "Activations, MB": f"{memory[axis]:.0f}",
            "Share of one rank's": f"{memory[axis] / memory['dp_shard']:.1%}",
        }
        for axis in JOBS
    ]
    print(tables.table(rows))


if __name__ == "__main__":
    main()
