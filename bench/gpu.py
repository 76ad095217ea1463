"""One run of the benchmark for a GPU: Llama 3.2 1B's shape in bfloat16, with 4,096 tokens a sample, on one rank.

`./run gpu-check` calls this program for each side and microbatch size. It needs no package but PyTorch. Its last line
of output is JSON: the median tokens/s of the timed steps, the TFLOP/s that those are, and the peak memory.
"""

import argparse
import json
import random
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

# The tokens/s of each step, and the peak memory in MB.
Measurement = tuple[list[float], float]


def random_tokens(workload: Workload) -> "array[int]":
    count = STEPS * workload.global_batch * workload.seq_len + 1
    return array("H", random.Random(0).choices(range(min(workload.vocabulary, 2**16)), k=count))


def run_braid(program: Path, workload: Workload, microbatch: int, device: str) -> Measurement:
    sizes = {key: getattr(workload, key) for key in ("dim", "layers", "heads", "kv_heads", "ffn", "vocabulary")}
    batch = {"seq_len": workload.seq_len, "global_batch": workload.global_batch, "microbatch": microbatch}
    keys = {f"model.{key}": value for key, value in sizes.items()} | {f"training.{k}": v for k, v in batch.items()}
    keys |= {"model.tie_embeddings": workload.tied, "model.rope_theta": ROPE_THETA, "optimizer.lr": LEARNING_RATE}
    keys |= {"training.steps": STEPS, "training.dtype": "bfloat16", "checkpoint.interval": 0, "trace.steps": []}
    keys |= {"job.device": device, "job.output": "run", "data.path": "tokens.bin", "data.shuffle": False}
    with tempfile.TemporaryDirectory(prefix="braid-bench-") as name:
        folder = Path(name)
        (folder / "tokens.bin").write_bytes(random_tokens(workload).tobytes())
        (folder / "job.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        if status := subprocess.run([program, "train", folder / "job.toml"]).returncode:
            raise SystemExit(status)
        steps = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return [step["tokens_per_second"] for step in steps], steps[-1]["peak_memory_mb"]


def run_pytorch(workload: Workload, microbatch: int, device: str) -> Measurement:
    """float32 weights under autocast, with each block and the loss compiled, and fused AdamW."""
    import torch

    from bench.llama import llama

    with torch.device(device):
        model = llama(workload)
    embedding, *blocks, head = model
    list(head.children())[-1].weight = embedding.weight
    for module in (*blocks, head):
        module.compile(dynamic=False)
    tokens_per_step = workload.global_batch * workload.seq_len

    @torch.compile(dynamic=False)
    def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return total / tokens_per_step

    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    samples = torch.tensor(random_tokens(workload), device=device).unfold(0, workload.seq_len + 1, workload.seq_len)
    speeds = []
    for step, batch in enumerate(samples.split(workload.global_batch), start=1):
        start = time.perf_counter()
        total = torch.zeros((), device=device)
        for part in batch.split(microbatch):
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(model(part[:, :-1]), part[:, 1:].contiguous())
            torch.autograd.backward(loss)
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {total.item():.4f}", flush=True)
        speeds.append(tokens_per_step / (time.perf_counter() - start))
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return speeds, (torch.cuda.max_memory_reserved() if device == "cuda" else on_host) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(WORKLOADS), required=True, help="cpu takes a tiny model")
    parser.add_argument("--microbatch", type=int, required=True)
    parser.add_argument("--braid", type=Path, help="the braid program; without it, PyTorch trains")
    options = parser.parse_args()
    job = (WORKLOADS[options.device], options.microbatch, options.device)
    speeds, memory = run_braid(options.braid, *job) if options.braid else run_pytorch(*job)
    speed = statistics.median(speeds[WARM_UP_STEPS:])
    tflops = speed * WORKLOADS[options.device].flop_per_token / 1e12
    print(json.dumps({"tokens_per_second": speed, "tflops": tflops, "peak_memory_mb": memory}))


if __name__ == "__main__":
    main()
