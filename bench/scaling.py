"""Shows that time and memory grow no faster than the work: braid alone, with FSDP, on larger shapes than `small`."""

from dataclasses import replace

from bench import runs, tables
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting, Workload

SMALL = replace(WORKLOADS["small"], global_batch=2)
SHAPES = [
    SMALL,
    Workload("SmolLM2-135M", 576, 30, 9, 3, ffn=1536, vocabulary=49152, seq_len=512, global_batch=2, tied=True),
    Workload("10 × small", 1280, 16, 20, 10, ffn=3840, vocabulary=8192, seq_len=512, global_batch=2),
    replace(SMALL, name="small, 8 × as long", seq_len=4096),
]


def row(shape: Workload) -> dict[str, str]:
    result = runs.run(runs.braid, Job(shape, LAYOUTS["fsdp"], Setting(1, lean=True), steps=3, warm_up=1))
    return {
        "Shape": shape.name,
        "Parameters": f"{shape.parameters / 1e6:.0f}M",
        "seq_len": f"{shape.seq_len:,}",
        "Tokens/s": f"{result.tokens_per_second:,.0f}",
        "GFLOP/s": f"{result.tokens_per_second * shape.flop_per_token / 1e9:.0f}",
        "Memory, MB": f"{result.peak_memory_mb:,.0f}",
        "Of which 16 bytes a parameter": f"{16 * shape.parameters / 2**20:,.0f}",
    }


if __name__ == "__main__":
    print(tables.table([row(shape) for shape in SHAPES]))
