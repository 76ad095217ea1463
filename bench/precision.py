"""Whether bfloat16's loss curve follows float32's. A run with other first weights shows how far curves usually lie
apart."""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench import runs, tables
from bench.workloads import LAYOUTS, Job, Setting, Workload

STEPS = 500
WINDOW = 100
MODEL = Workload("bytes", 128, 4, 4, 2, ffn=384, vocabulary=256, seq_len=128, global_batch=8)


def curve(model: Workload, dtype: str, seed: int = 0) -> list[float]:
    """The losses of a run with DDP on the bytes of braid's own text, in one shuffled order."""
    job = Job(model, LAYOUTS["ddp"], Setting(model.global_batch // 2), STEPS)

    def on_text(job: Job, folder: Path) -> list[list[str]]:
        text = np.frombuffer(runs.own_text().encode(), np.uint8).astype(np.int64)
        samples = text[: len(text) // model.seq_len * model.seq_len].reshape(-1, model.seq_len)
        np.save(folder / "tokens.npy", np.random.default_rng(0).permutation(samples).flatten())
        return [[*runs.braid(job, folder)[0], f"--job.seed={seed}"]]

    return [step["loss"] for step in runs.run(on_text, replace(job, dtype=dtype)).metrics]


def means(losses: list[float]) -> dict[str, str]:
    return {
        f"{first + 1} to {first + WINDOW}": f"{statistics.mean(losses[first : first + WINDOW]):.4f}"
        for first in range(0, STEPS, WINDOW)
    }


def main() -> None:
    wide = curve(MODEL, "float32")
    curves = {
        "float32": wide,
        "bfloat16": curve(MODEL, "bfloat16"),
        "float32, another seed": curve(MODEL, "float32", 1),
    }
    rows = [
        {"Mean loss of steps": name, **means(losses)}
        | {"Largest gap in a step": f"{max(abs(a - b) for a, b in zip(losses, wide, strict=True)):.4f}"}
        for name, losses in curves.items()
    ]
    print(tables.table(rows))


if __name__ == "__main__":
    main()
