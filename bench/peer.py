"""One rank of the peer, PyTorch. `python -m bench.peer FOLDER RANK` trains the job that runs.py left in FOLDER."""

import json
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch._functorch.config
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from bench.llama import Rope, SwiGlu, llama, load_weights
from bench.peer_layouts import BY_AXIS, Loss, Part
from bench.workloads import CORES, LEARNING_RATE, Job


def compile_model(model: nn.Sequential, job: Job) -> None:
    modules = list(model)[1:]
    if job.layout.axis == "tp":
        # The backward of an uncompiled embedding fails behind a compiled block.
        modules = list(model)[:-1]
    if job.layout.schedule == "ZBVZeroBubble":
        # A compiled block has one backward node, which a split backward pass would run in full twice.
        modules = [module for module in model.modules() if isinstance(module, nn.RMSNorm | Rope | SwiGlu)]
        torch._functorch.config.donated_buffer = False  # the input pass keeps the graph for the weight pass
    for module in modules:
        module.compile(dynamic=False)


def summed_loss(job: Job) -> Loss:
    tokens = job.workload.global_batch * job.workload.seq_len

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum") / tokens

    return loss


def build_llama(job: Job) -> Part:
    loss = summed_loss(job)
    model = llama(job.workload, job.setting.onednn)
    if job.weights:
        load_weights(model, job.weights)
    if job.setting.compiled:
        compile_model(model, job)
    compile_loss = job.setting.compiled and job.layout.axis != "tp"  # loss_parallel() works only in eager code
    return BY_AXIS[job.layout.axis](model, torch.compile(loss, dynamic=False) if compile_loss else loss, job)


def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    # Tensor parallelism makes DTensors of the matrices alone, so these groups also keep the two kinds apart.
    groups = [
        {"params": [parameter for parameter in parameters if parameter.dim() > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in parameters if parameter.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)


@torch.no_grad()
def clip(parameters: list[nn.Parameter], loss: float, pipelined: bool) -> tuple[float, float]:
    """Clips the global norm to 1. Returns the job's loss and the norm, which travel in one all-reduce."""
    gradients, squares = [], 0.0
    for parameter in parameters:
        gradient, unique = parameter.grad, pipelined
        if isinstance(gradient, DTensor):
            if gradient.placements[0].is_partial():
                parameter.grad = gradient = gradient.redistribute(placements=[Replicate()])
            unique = gradient.placements[0].is_shard()
            gradient = gradient.to_local()
        assert gradient is not None
        gradients.append(gradient)
        squares += gradient.flatten().dot(gradient.flatten()).item() / (1 if unique else dist.get_world_size())
    sums = torch.tensor([loss, squares])
    dist.all_reduce(sums)
    norm = sums[1].sqrt().item()
    if norm > 1:
        torch._foreach_mul_(gradients, 1 / norm)
    return sums[0].item(), norm


def train(part: Part, job: Job, folder: Path) -> None:
    parameters = list(part.module.parameters())
    optimizer = adamw(parameters)
    tokens = torch.from_numpy(np.load(folder / "tokens.npy")).long().to(job.device)
    samples = tokens.unfold(0, job.workload.seq_len + 1, job.workload.seq_len)

    for step, batch in enumerate(samples.split(job.workload.global_batch)[: job.steps], start=1):
        start = time.perf_counter()
        inputs, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
        # Around all of the microbatches, so that eager code keeps the weights that autocast has cast.
        with torch.autocast(job.device, torch.bfloat16, enabled=job.dtype == "bfloat16"):
            own_loss = part.backward(inputs, targets)
        loss, norm = clip(parameters, own_loss, pipelined=job.layout.axis == "pp")
        optimizer.step()
        optimizer.zero_grad()
        speed = inputs.numel() / (time.perf_counter() - start)
        if dist.get_rank() == 0:
            with (folder / "run" / "metrics.jsonl").open("a") as file:
                print(
                    json.dumps({"step": step, "loss": loss, "grad_norm": norm, "tokens_per_second": speed}), file=file
                )


def main(folder: Path, rank: int, build: Callable[[Job], Part] = build_llama) -> None:
    job: Job = pickle.loads((folder / "job.pickle").read_bytes())
    ranks = job.layout.ranks
    torch.set_num_threads(CORES // ranks)
    if job.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.set_default_device(torch.device("cuda", torch.cuda.current_device()))
    backend = "nccl" if job.device == "cuda" and torch.cuda.device_count() >= ranks else "gloo"
    dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
    train(build(job), job, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
