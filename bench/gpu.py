"""One run of the benchmark for a GPU: Llama 3.2 1B's shape in bfloat16, with 4,096 tokens a sample, on one rank.

`./run gpu-check` calls this program for braid, and for each microbatch size of PyTorch. It needs only PyTorch.
Its last line of output is JSON: the median tokens/s of the timed steps, the TFLOP/s that those are, the peak memory,
the microbatch size, and braid's MFU. The object is empty if PyTorch's microbatch does not fit.
"""

import argparse
import json
import random
import re
import resource
import statistics
import subprocess
import tempfile
import time
from array import array
from pathlib import Path

from bench.workloads import LEARNING_RATE, ROPE_THETA, Workload

WORKLOADS = {
    "cuda": Workload("1B", 2048, 16, 32, 8, ffn=8192, vocabulary=128256, seq_len=4096, global_batch=8, tied=True),
    "cpu": Workload("tiny", 64, 2, 4, 2, ffn=128, vocabulary=512, seq_len=64, global_batch=8, tied=True),
}
WARM_UP_STEPS = 3
STEPS = WARM_UP_STEPS + 8

# The figures of each step.
Measurement = list[dict[str, float]]


def random_tokens(workload: Workload, steps: int) -> "array[int]":
    count = steps * workload.global_batch * workload.seq_len + 1
    return array("H", random.Random(0).choices(range(min(workload.vocabulary, 2**16)), k=count))


def run_braid(program: Path, workload: Workload, steps: int, microbatch: int | None, device: str) -> Measurement:
    sizes = {key: getattr(workload, key) for key in ("dim", "layers", "heads", "kv_heads", "ffn", "vocabulary")}
    batch = {"seq_len": workload.seq_len, "global_batch": workload.global_batch}
    batch |= {"microbatch": microbatch} if microbatch else {}
    keys = {f"model.{key}": value for key, value in sizes.items()} | {f"training.{k}": v for k, v in batch.items()}
    keys |= {"model.tie_embeddings": workload.tied, "model.rope_theta": ROPE_THETA, "optimizer.lr": LEARNING_RATE}
    keys |= {"training.steps": steps, "training.dtype": "bfloat16", "checkpoint.interval": 0, "trace.steps": []}
    keys |= {"job.device": device, "job.output": "run", "data.path": "tokens.bin", "data.shuffle": False}
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        (folder / "tokens.bin").write_bytes(random_tokens(workload, steps).tobytes())
        (folder / "job.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        if status := subprocess.run([program, "train", folder / "job.toml"]).returncode:
            raise SystemExit(status)
        size = int(re.findall(r"of up to (\d+)", (folder / "run" / "summary.txt").read_text())[0])
        lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"microbatch": size} for line in lines]


def run_pytorch(workload: Workload, steps: int, microbatch: int, device: str) -> Measurement:
    """float32 weights under autocast, with each block and the loss compiled, and fused AdamW."""
    import torch

    from bench.llama import llama

    with torch.device(device):
        model = llama(workload)
    for module in list(model)[1:]:
        module.compile(dynamic=False)
    tokens_per_step = workload.global_batch * workload.seq_len

    @torch.compile(dynamic=False)
    def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return total / tokens_per_step

    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    tokens = torch.tensor(random_tokens(workload, steps), device=device)

    def take_step(batch: torch.Tensor) -> float:
        total = torch.zeros((), device=device)
        for part in batch.split(microbatch):
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(model(part[:, :-1]), part[:, 1:].contiguous())
            torch.autograd.backward(loss)
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    measurement: Measurement = []
    for batch in tokens.unfold(0, workload.seq_len + 1, workload.seq_len).split(workload.global_batch):
        start = time.perf_counter()
        try:
            print(f"step {len(measurement) + 1}  loss {take_step(batch):.4f}", flush=True)
        except torch.OutOfMemoryError:
            return []
        speed = tokens_per_step / (time.perf_counter() - start)
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_reserved() if device == "cuda" else on_host
        measurement.append({"tokens_per_second": speed, "peak_memory_mb": peak / 2**20, "microbatch": microbatch})
    return measurement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(WORKLOADS), required=True, help="cpu takes a tiny model")
    parser.add_argument("--microbatch", type=int, help="default: braid's own choice, or 1 for PyTorch")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"of which {WARM_UP_STEPS} are not timed ({STEPS})")
    parser.add_argument("--braid", type=Path, help="the braid program; without it, PyTorch trains")
    options = parser.parse_args()
    workload = WORKLOADS[options.device]
    if options.braid:
        steps = run_braid(options.braid, workload, options.steps, options.microbatch, options.device)
    else:
        steps = run_pytorch(workload, options.steps, options.microbatch or 1, options.device)
    figures = {}
    if timed := steps[WARM_UP_STEPS:]:
        figures = {
            key: statistics.median(step[key] for step in timed)
            for key in ("tokens_per_second", "mfu")
            if key in steps[0]
        }
        figures |= {key: steps[-1][key] for key in ("peak_memory_mb", "microbatch")}
        figures["tflops"] = figures["tokens_per_second"] * workload.flop_per_token / 1e12
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
