"""Shows that time and memory grow no faster than the work: braid alone, with FSDP, on a much larger model."""

from dataclasses import replace

from bench import runs, tables
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting, Workload

SMALL = replace(WORKLOADS["small"], global_batch=2)
SHAPES = [SMALL, Workload("10 × small", 1280, 16, 20, 10, ffn=3840, vocabulary=8192, seq_len=512, global_batch=2)]


def row(shape: Workload) -> dict[str, str]:
    job = Job(shape, LAYOUTS["fsdp"], Setting(1, lean=True), steps=3)
    results = [runs.run(runs.braid, job) for _ in range(runs.ROUNDS)]
    return {
        "Shape": shape.name,
        "Parameters": f"{shape.parameters / 1e6:.0f}M",
        "GFLOP/s": tables.summary((result.tokens_per_second * shape.flop_per_token / 1e9 for result in results), ".0f"),
        "Memory, MB": f"{max(result.peak_memory_mb for result in results):,.0f}",
        "Of which 16 bytes a parameter": f"{16 * shape.parameters / 2**20:,.0f}",
    }


if __name__ == "__main__":
    print(tables.table([row(shape) for shape in SHAPES]))
