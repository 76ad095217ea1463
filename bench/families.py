"""Each model family beside Llama, at the same shape and with DDP. The families take turns with Llama."""

from dataclasses import replace

from bench import runs, tables
from bench.workloads import LAYOUTS, WORKLOADS, Job, Setting, Workload

WINDOW = 128
# For each family with a sliding window, every how many layers has full attention instead. 0 stands for none.
FULL_ATTENTION_INTERVALS = {"mistral": 0, "gemma2": 2, "gemma3_text": 6, "olmo3": 4}
FAMILIES = ["mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "olmo3", "smollm3", "granite"]


def flop_per_token(workload: Workload, family: str) -> float:
    """Llama's, less attention's work on the keys that a window hides."""
    if family not in FULL_ATTENTION_INTERVALS:
        return workload.flop_per_token
    interval = FULL_ATTENTION_INTERVALS[family]
    sliding = workload.layers - (workload.layers // interval if interval else 0)
    hidden_keys = (workload.seq_len - WINDOW) ** 2 / (2 * workload.seq_len)
    return workload.flop_per_token - 12 * sliding * workload.dim * hidden_keys


def job(workload: Workload, family: str) -> Job:
    keys: dict[str, object] = {"architecture": family}
    if family in FULL_ATTENTION_INTERVALS:
        keys["sliding_window"] = WINDOW
    return Job(workload, LAYOUTS["ddp"], Setting(workload.microbatch), steps=5, warm_up=1, model_keys=keys)


def shares_of_llama(workload: Workload) -> dict[str, list[float]]:
    """Of Llama's FLOP/s."""
    speeds = runs.speeds_over(job(workload, "llama"), {family: job(workload, family) for family in FAMILIES})
    return {
        family: [speed * flop_per_token(workload, family) / workload.flop_per_token for speed in speeds[family]]
        for family in FAMILIES
    }


def main() -> None:
    debug, small = WORKLOADS["debug"], WORKLOADS["small"]
    workloads = [replace(debug, global_batch=8), replace(small, global_batch=2)]
    shares = {workload.name: shares_of_llama(workload) for workload in workloads}
    rows = [
        {"Family": f"`{family}`"}
        | {f"Of Llama's GFLOP/s on `{name}`": tables.summary(each[family], ".0%") for name, each in shares.items()}
        for family in FAMILIES
    ]
    print(tables.table(rows))


if __name__ == "__main__":
    main()
